#pragma once

// Attention as one call that never stores the scores. The CPU takes every case, a tile at a time. On a GPU it
// is cuDNN's, which takes only the common ones; core/ops/attention_blocks.h serves the rest.

#include <array>

#include <lockstep/kernels/calls/dropout.h>
#include <lockstep/kernels/error.h>
#include <lockstep/kernels/runtime/config.h>

namespace lockstep::kernels {

/// An array of [batch, heads, rows, columns]. A stride is 0 where it is broadcast.
struct HeadArray {
  void* data = nullptr;
  DType dtype = DType::F32;
  std::array<int64_t, 4> strides = {};
};

/// The vendor's library was offered a call, and does not run it. Its results may be partly written.
class AttentionDeclined : public Error {
 public:
  AttentionDeclined(const char* fallback, const std::string& reason) : Error(reason), fallback_(fallback) {}

  /// The string literal for `note_fallback`.
  const char* fallback() const { return fallback_; }

 private:
  const char* fallback_;
};

/// out = dropout(softmax(q k' * scale + addends)) v, over the keys that the masks allow. A query with no such
/// key gives zeros. No size is zero.
struct FusedAttention {
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;  ///< divides `heads`; each serves that many neighbouring heads of q
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t width = 0;  ///< of q and k
  int64_t value_width = 0;
  double scale = 1;
  bool causal = false;
  int64_t diagonal = 0;  ///< if `causal`, query i sees the keys up to i + diagonal; 0 or keys - queries
  /// These four have one dtype.
  HeadArray q = {};
  HeadArray k = {};
  HeadArray v = {};
  HeadArray out = {};
  /// Optional, of the scores' shape.
  std::array<HeadArray, 2> addends = {};
  HeadArray allowed = {};
  DropoutMask dropout = {};  ///< over contiguous scores; none if it has no state
  /// For the gradient: room for two numbers of the compute type per query and head, which only the backend
  /// reads. Null if no gradient will be asked for.
  void* statistics = nullptr;
  /// Optional, and only on the CPU: `out` before it is rounded to 16 bits, contiguous. The gradient subtracts
  /// nearly equal numbers, one of which comes from there.
  void* wide_out = nullptr;

  /// Whether `device` is offered this call. It looks at the arrays' alignment, but not at their values.
  bool runs_on(Device device) const;
  /// Whether a vendor's library runs it there. Then it and its gradient may still throw `AttentionDeclined`.
  static bool is_vendors(Device device) { return device.is_cuda(); }

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

/// The gradients of a `forward` that has run with `statistics`.
struct FusedAttentionGrad {
  FusedAttention forward = {};
  HeadArray dout = {};
  /// These three are overwritten. They may be parts of one array, but do not overlap.
  HeadArray dq = {};
  HeadArray dk = {};
  HeadArray dv = {};
  /// Optional, in the compute type and with dense rows. They are added to, and so sum over a stride of 0.
  std::array<HeadArray, 2> daddends = {};

  /// Whether `device` takes these arrays' layouts. If not, the gradient is computed in blocks.
  bool runs_on(Device device) const;

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

namespace cuda {

bool runs(const FusedAttention& call, Device device);
bool runs(const FusedAttentionGrad& call, Device device);

}  // namespace cuda

inline bool FusedAttention::runs_on(Device device) const {
  if constexpr (kWithCuda) {
    if (device.is_cuda()) return cuda::runs(*this, device);
  }
  // Fewer, as in decoding, would not repay the packing of the keys and values.
  constexpr int64_t kFewestQueries = 4;
  return queries >= kFewestQueries;
}

inline bool FusedAttentionGrad::runs_on(Device device) const {
  if constexpr (kWithCuda) {
    if (device.is_cuda()) return cuda::runs(*this, device);
  }
  return true;
}

}  // namespace lockstep::kernels
