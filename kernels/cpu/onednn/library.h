#pragma once

// oneDNN is opened at run time, and the part of its C interface that we call is declared here. So neither
// building nor linking needs it, and one program works with version 2, with version 3 and with neither.
// tests/kernels/cpu/onednn_test.cc compares these declarations with oneDNN's headers, where it finds them.

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>

namespace lockstep::kernels::cpu::onednn {

using Status = int;  ///< 0 is success
using Handle = void*;

constexpr Status kOutOfMemory = 1;
constexpr int kTypeOfDestination = 0;
constexpr int kBF16 = 2;
constexpr int kF32 = 3;
constexpr int kCpuEngine = 1;
constexpr unsigned kInOrderStream = 1;
constexpr unsigned kSequentialRuntime = 1;
constexpr unsigned kOpenMpRuntime = 2;
constexpr int kCallersScratchpad = 1;
constexpr int kStrictMath = 0;
constexpr int kQueryImplementation = 8;
constexpr int kQueryArgumentLayout = 255;
constexpr int kMostDimensions = 12;
constexpr int kAnyFormat = 1;
constexpr int kForwardTraining = 64;
constexpr int kDirectConvolution = 1;

/// What an array is to a primitive.
enum class Role : int {
  Source = 1,
  Destination = 17,
  Weights = 33,
  Scratchpad = 80,
  SourceGradient = 129,
  DestinationGradient = 145,
  WeightsGradient = 161
};

struct Argument {
  Role role;
  Handle memory;
};

struct Version {
  int major, minor, patch;
  const char* hash;
  unsigned cpu_runtime, gpu_runtime;
};

/// Room for a descriptor of version 2, which is a struct that the caller owns. Version 3 has handles instead.
template <size_t Bytes>
struct alignas(8) Version2Struct {
  std::byte bytes[Bytes];
};
using Version2Layout = Version2Struct<1024>;
using Version2Matmul = Version2Struct<4096>;
using Version2Convolution = Version2Struct<8192>;

/// Each function is oneDNN's of that name after `dnnl_`. Those of the other version are null.
struct Library {
  Version version;
  Handle engine;

  Status (*engine_create)(Handle*, int kind, size_t index);
  Status (*stream_create)(Handle*, Handle engine, unsigned flags);
  Status (*stream_wait)(Handle);
  Status (*stream_destroy)(Handle);
  size_t (*memory_desc_get_size)(const void* layout);
  Status (*memory_create)(Handle*, const void* layout, Handle engine, void* data);
  Status (*memory_destroy)(Handle);
  Status (*post_ops_create)(Handle*);
  Status (*post_ops_destroy)(Handle);
  Status (*primitive_attr_create)(Handle*);
  Status (*primitive_attr_set_scratchpad_mode)(Handle, int mode);
  Status (*primitive_attr_set_fpmath_mode)(Handle, int mode);
  Status (*primitive_attr_set_post_ops)(Handle, Handle post_ops);
  Status (*primitive_attr_destroy)(Handle);
  Status (*primitive_desc_query)(Handle, int what, int index, void* result);
  const void* (*primitive_desc_query_md)(Handle, int what, int index);
  Status (*primitive_desc_destroy)(Handle);
  Status (*reorder_primitive_desc_create)(Handle*, const void* from, Handle from_engine, const void* to,
                                          Handle to_engine, Handle attributes);
  Status (*primitive_create)(Handle*, Handle descriptor);
  Status (*primitive_execute)(Handle, Handle stream, int count, const Argument*);
  Status (*primitive_destroy)(Handle);
  Status (*sgemm)(char a_transposed, char b_transposed, int64_t m, int64_t n, int64_t k, float alpha,
                  const void* a, int64_t a_row_stride, const void* b, int64_t b_row_stride, float beta,
                  void* out, int64_t out_row_stride);

  struct {
    Status (*memory_desc_init_by_strides)(Version2Layout*, int rank, const int64_t* sizes, int type,
                                          const int64_t* strides);
    Status (*memory_desc_init_by_tag)(Version2Layout*, int rank, const int64_t* sizes, int type, int tag);
    Status (*post_ops_append_sum)(Handle, float scale);
    Status (*matmul_desc_init)(Version2Matmul*, const void* a, const void* b, const void* bias,
                               const void* out);
    Status (*dilated_convolution_forward_desc_init)(Version2Convolution*, int purpose, int algorithm,
                                                    const void* x, const void* w, const void* bias,
                                                    const void* y, const int64_t* strides,
                                                    const int64_t* gaps, const int64_t* before,
                                                    const int64_t* after);
    Status (*dilated_convolution_backward_data_desc_init)(Version2Convolution*, int algorithm, const void* x,
                                                          const void* w, const void* y,
                                                          const int64_t* strides, const int64_t* gaps,
                                                          const int64_t* before, const int64_t* after);
    Status (*dilated_convolution_backward_weights_desc_init)(Version2Convolution*, int algorithm,
                                                             const void* x, const void* w, const void* bias,
                                                             const void* y, const int64_t* strides,
                                                             const int64_t* gaps, const int64_t* before,
                                                             const int64_t* after);
    Status (*primitive_desc_create)(Handle*, const void* operation, Handle attributes, Handle engine,
                                    Handle forward);
  } v2;

  struct {
    Status (*memory_desc_create_with_strides)(Handle*, int rank, const int64_t* sizes, int type,
                                              const int64_t* strides);
    Status (*memory_desc_create_with_tag)(Handle*, int rank, const int64_t* sizes, int type, int tag);
    Status (*memory_desc_destroy)(Handle);
    Status (*post_ops_append_sum)(Handle, float scale, int32_t zero_point, int type);
    Status (*matmul_primitive_desc_create)(Handle*, Handle engine, const void* a, const void* b,
                                           const void* bias, const void* out, Handle attributes);
    Status (*convolution_forward_primitive_desc_create)(Handle*, Handle engine, int purpose, int algorithm,
                                                        const void* x, const void* w, const void* bias,
                                                        const void* y, const int64_t* strides,
                                                        const int64_t* gaps, const int64_t* before,
                                                        const int64_t* after, Handle attributes);
    Status (*convolution_backward_data_primitive_desc_create)(Handle*, Handle engine, int algorithm,
                                                              const void* x, const void* w, const void* y,
                                                              const int64_t* strides, const int64_t* gaps,
                                                              const int64_t* before, const int64_t* after,
                                                              Handle forward, Handle attributes);
    Status (*convolution_backward_weights_primitive_desc_create)(Handle*, Handle engine, int algorithm,
                                                                 const void* x, const void* w,
                                                                 const void* bias, const void* y,
                                                                 const int64_t* strides, const int64_t* gaps,
                                                                 const int64_t* before, const int64_t* after,
                                                                 Handle forward, Handle attributes);
  } v3;
};

/// The first of libdnnl.so.3 and libdnnl.so.2 that the dynamic loader finds and that we can use, or null. The
/// first call opens it, which costs time and memory, so ask only when there is work for it.
const Library* library();
/// Why `library()` is null.
std::string why_no_library();

/// Throws unless `status` is success.
void check(Status status);

/// While it lives, oneDNN stays on the calling thread. Have one around every call that plans or computes: our
/// kernels split the work, so that they give the same bits inside a parallel region and in a child of `fork`.
class OneThread {
 public:
  OneThread();
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;
  ~OneThread();

 private:
  int before_;
};

/// Hold this while making a primitive, which takes locks inside oneDNN. `fork` waits for it, so
/// that a child never inherits those locks held.
std::mutex& setup_mutex();

/// Which work goes to oneDNN.
enum class Use {
  Never,
  WhereItWins,
  Always,  ///< all that it has a kernel for, however small, and it is an error if there is no library
};

/// What the environment variable LOCKSTEP_ONEDNN says, until `set_use` is called.
Use use();
/// For tests. It applies to all threads.
void set_use(Use value);

}  // namespace lockstep::kernels::cpu::onednn
