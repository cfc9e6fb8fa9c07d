#pragma once

#include <cstdint>
#include <iosfwd>
#include <map>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <lockstep/kernels/device.h>
#include <lockstep/kernels/dtype.h>
#include <lockstep/kernels/error.h>
#include <lockstep/kernels/shape.h>

// CUDA's 16-bit types, which `data_ptr` takes without CUDA's headers.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
struct __half;
struct __nv_bfloat16;
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace lockstep {

namespace detail {

struct TensorImpl;

/// The narrowest dtype that holds a T.
template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, bool>       ? DType::Bool
                           : std::is_same_v<T, float>    ? DType::F32
                           : std::is_floating_point_v<T> ? DType::F64
                           : std::is_same_v<T, uint8_t>  ? DType::U8
                           : std::is_same_v<T, int32_t>  ? DType::I32
                                                         : DType::I64;

/// How the host stores an element of `kDTypeOf<T>`.
template <class T>
using HostElement =
    std::conditional_t<std::is_floating_point_v<T>,
                       std::conditional_t<std::is_same_v<T, float>, float, double>,
                       std::conditional_t<element_size(kDTypeOf<T>) == 1, uint8_t,
                                          std::conditional_t<std::is_same_v<T, int32_t>, int32_t, int64_t>>>;

/// The dtype whose elements are exactly a T. For `void` there is none.
template <class T>
constexpr std::optional<DType> stored_dtype() {
  if constexpr (std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>) {
    return std::is_same_v<T, __half> ? DType::F16 : DType::BF16;
  } else if constexpr (std::is_void_v<T>) {
    return {};
  } else {
    static_assert(std::is_same_v<T, bool> || std::is_same_v<T, HostElement<T>>,
                  "no dtype has elements of this type");
    return kDTypeOf<T>;
  }
}

}  // namespace detail

class TensorOrScalar;
struct BackwardOptions;
struct ValuesAndIndices;

/// The order of a tensor's elements in memory. Its shape and its indices are the same in both.
enum class MemoryFormat {
  Contiguous,    ///< row-major
  ChannelsLast,  ///< for [N, C, H, W] alone: stored as [N, H, W, C], in which convolutions are fastest
};

/// A handle to an n-dimensional array. Copies of the handle share the data and the gradient.
/// Views, reductions and in-place writes are methods; all other ops are free functions.
class Tensor {
 public:
  /// An undefined tensor, such as a missing gradient or bias. Using it in an op is an error.
  Tensor() = default;
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) = default;
  // Assigning points a handle elsewhere. So `x[0] = y` would do nothing, and does not compile: use `copy_`.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & = default;
  ~Tensor() = default;

  bool defined() const { return impl_ != nullptr; }
  const Shape& shape() const&;
  /// In elements.
  const Shape& strides() const&;
  // A temporary gives copies, so that `for (int64_t n : (a + b).shape())` is safe.
  Shape shape() const&& { return shape(); }
  Shape strides() const&& { return strides(); }
  int dim() const { return shape().size(); }
  int64_t size(int dim) const;
  int64_t numel() const { return shape().numel(); }
  DType dtype() const;
  Device device() const;
  bool is_contiguous() const;
  bool is_contiguous(MemoryFormat format) const;
  /// Whether both handles refer to the same tensor.
  bool is_same(const Tensor& other) const { return impl_ == other.impl_; }

  // Reading. On a GPU these wait for the device.

  /// The only element.
  template <class T = double>
  T item() const {
    detail::HostElement<T> value{};
    read("item", &value, detail::kDTypeOf<T>, 1);
    return static_cast<T>(value);
  }
  /// All elements in row-major order, converted to T.
  template <class T>
  std::vector<T> to_vector() const {
    std::vector<detail::HostElement<T>> values;
    try {
      values.resize(static_cast<size_t>(numel()));
    } catch (const std::bad_alloc&) {
      refuse_host_copy();
    }
    read("to_vector", values.data(), detail::kDTypeOf<T>, numel());
    if constexpr (std::is_same_v<T, detail::HostElement<T>>) {
      return values;
    } else {
      return std::vector<T>(values.begin(), values.end());
    }
  }

  // The address of the first element, on the tensor's device, for a kernel of your own (ops/memory.cc). T
  // must be the dtype's, or `void`. Follow `strides()`, or take `contiguous()` first.

  /// Counts as a write, which is how saved tensors, 16-bit copies and other ranks notice one. So ask again
  /// before each write.
  template <class T = void>
  T* data_ptr() const {
    return static_cast<T*>(address(detail::stored_dtype<T>(), /*writes=*/true));
  }
  template <class T = void>
  const T* const_data_ptr() const {
    return static_cast<const T*>(address(detail::stored_dtype<T>(), /*writes=*/false));
  }

  // Conversions (ops/conversions.cc). All but `clone` return the tensor itself when there is nothing to do.

  Tensor to(DType dtype) const;
  Tensor to(Device device) const;
  /// With `ChannelsLast` this opts in: ops on the result keep that format, so `view` may refuse theirs.
  Tensor to(MemoryFormat format) const;
  Tensor contiguous() const;
  /// The same as `to(format)`.
  Tensor contiguous(MemoryFormat format) const;
  /// A copy that is contiguous, or channels-last if this tensor is.
  Tensor clone() const;

  // Views, which share the data (ops/views.cc).

  /// One size may be -1. An error if the strides do not allow a view.
  Tensor view(const Shape& shape) const;
  /// Like `view`, but copies where it has to.
  Tensor reshape(const Shape& shape) const;
  Tensor flatten(int start_dim = 0, int end_dim = -1) const;
  Tensor permute(const Dims& dims) const;
  Tensor transpose(int dim0, int dim1) const;
  /// Repeats dimensions of size 1 without copying. A size of -1 keeps that dimension.
  Tensor expand(const Shape& shape) const;
  /// Drops `dim` if its size is 1, or without a `dim` every dimension of size 1.
  Tensor squeeze(std::optional<int> dim = {}) const;
  Tensor unsqueeze(int dim) const;
  /// Python's `start:end:step` along `dim`: negative bounds count from the end, and both are clamped.
  Tensor slice(int dim, int64_t start, int64_t end = INT64_MAX, int64_t step = 1) const;
  /// Entry `index` of `dim`, without that dimension. A negative index counts from the end.
  Tensor select(int dim, int64_t index) const;
  Tensor operator[](int64_t index) const { return select(0, index); }
  /// Slices of `split_size` along `dim`. The last may be shorter.
  std::vector<Tensor> split(int64_t split_size, int dim = 0) const;
  /// `split` by the size of `dim` over `chunks`, rounded up, which can leave fewer than `chunks`.
  std::vector<Tensor> chunk(int64_t chunks, int dim = 0) const;
  /// Every entry of `dim`, each without that dimension.
  std::vector<Tensor> unbind(int dim = 0) const;

  // Indexing by i64 or i32 tensors (ops/indexing.cc). An index out of range is an error; on a GPU, at the
  // next host read.

  Tensor index_select(int dim, const Tensor& index) const;
  Tensor gather(int dim, const Tensor& index) const;

  // Reductions over `dims`, or over everything if that is empty (ops/reductions.cc). They accumulate in fp32
  // or wider.

  Tensor sum(const Dims& dims = {}, bool keepdim = false) const;
  Tensor mean(const Dims& dims = {}, bool keepdim = false) const;
  /// Divides by the count minus `correction`.
  Tensor var(const Dims& dims = {}, int64_t correction = 1, bool keepdim = false) const;
  Tensor std(const Dims& dims = {}, int64_t correction = 1, bool keepdim = false) const;
  /// The vector p-norm, for p > 0 or infinity. Its gradient at 0 is 0.
  Tensor norm(double p = 2, const Dims& dims = {}, bool keepdim = false) const;
  Tensor logsumexp(const Dims& dims = {}, bool keepdim = false) const;
  /// Equal extremes share the gradient.
  Tensor amax(const Dims& dims = {}, bool keepdim = false) const;
  Tensor amin(const Dims& dims = {}, bool keepdim = false) const;
  /// The first position of the extreme along `dim`, or in the flattened tensor.
  Tensor argmax(std::optional<int> dim = {}, bool keepdim = false) const;
  Tensor argmin(std::optional<int> dim = {}, bool keepdim = false) const;
  /// The first extreme along `dim`, which alone gets the gradient, and its position (ops/sorting.cc).
  ValuesAndIndices max(int dim, bool keepdim = false) const;
  ValuesAndIndices min(int dim, bool keepdim = false) const;
  /// Its gradient is right at zeros too (ops/scans.cc).
  Tensor prod(const Dims& dims = {}, bool keepdim = false) const;
  Tensor any(const Dims& dims = {}, bool keepdim = false) const;
  Tensor all(const Dims& dims = {}, bool keepdim = false) const;

  // In-place writes (ops/in_place.cc; the random ones in ops/random.cc). Outside `NoGrad` they are an error
  // if this tensor, the one it is a view of, or a source requires a gradient. Sources are broadcast.

  /// Converts dtype and device.
  Tensor copy_(const Tensor& source) const;
  Tensor fill_(const TensorOrScalar& value) const;
  Tensor zero_() const;
  Tensor add_(const TensorOrScalar& other) const;
  Tensor sub_(const TensorOrScalar& other) const;
  Tensor mul_(const TensorOrScalar& other) const;
  Tensor div_(const TensorOrScalar& other) const;
  Tensor clamp_(const TensorOrScalar& min, const TensorOrScalar& max) const;
  Tensor uniform_(double from = 0, double to = 1) const;
  Tensor normal_(double mean = 0, double std = 1) const;

  // Autograd (autograd/autograd.cc).

  bool requires_grad() const;
  /// Sets it, on a floating-point tensor that no recorded op produced.
  Tensor requires_grad_(bool requires_grad = true) const;
  /// The same data, cut off from the graph.
  Tensor detach() const;
  /// Adds this tensor's gradient to that of each leaf it depends on.
  void backward() const;
  void backward(const BackwardOptions& options) const;
  /// The true gradient: never scaled, and f32 (f64 for an f64 tensor). Undefined if there is none.
  /// The next backward may write this very buffer, so `clone()` it to keep it; after a weighted
  /// backward, or a reduction across ranks, it is a read-only copy.
  Tensor grad() const;
  /// Replaces the gradient with a copy of `gradient`, or clears it if that is undefined.
  void set_grad(const Tensor& gradient) const;
  /// A parameter's path in the module that holds it, such as "conv1.weight". Otherwise empty.
  std::string name() const;

  // Internal, like all that mentions `detail`: it may change in any release.
  explicit Tensor(std::shared_ptr<detail::TensorImpl> impl) : impl_(std::move(impl)) {}
  detail::TensorImpl& impl() const {
    if (impl_ == nullptr) refuse_undefined();
    return *impl_;
  }

 private:
  [[noreturn]] static void refuse_undefined();
  [[noreturn]] void refuse_host_copy() const;
  void* address(std::optional<DType> expected, bool writes) const;
  void read(const char* op, void* destination, DType as, int64_t count) const;

  std::shared_ptr<detail::TensorImpl> impl_;
};

/// For a structured binding. The indices are i64.
struct ValuesAndIndices {
  Tensor values;
  Tensor indices;
};

/// An argument that may be a tensor or a number, or `{}` for none where that is allowed.
class TensorOrScalar {
 public:
  TensorOrScalar() = default;
  TensorOrScalar(Tensor tensor) : tensor_(std::move(tensor)) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  TensorOrScalar(T value)
      : real_(static_cast<double>(value)),
        integer_(std::is_integral_v<T> ? static_cast<int64_t>(value) : 0),
        kind_(std::is_same_v<T, bool> ? DType::Bool
              : std::is_integral_v<T> ? DType::I64
                                      : DType::F64) {}

  bool defined() const { return is_scalar() || tensor_.defined(); }
  bool is_scalar() const { return kind_.has_value(); }
  /// Undefined for a number.
  const Tensor& tensor() const { return tensor_; }
  /// For a number: bool, i64 or f64.
  DType dtype() const { return kind_ ? *kind_ : tensor_.dtype(); }
  double real() const { return real_; }
  /// Meaningful for a bool or an integer.
  int64_t integer() const { return integer_; }

 private:
  Tensor tensor_;
  double real_ = 0;
  int64_t integer_ = 0;
  std::optional<DType> kind_;
};

struct BackwardOptions {
  /// The gradient with respect to the tensor itself; needed unless that has one element.
  Tensor gradient = {};
  /// Keeps the graph for another backward.
  bool retain_graph = false;
  /// Only these leaves receive gradients, and only what they need is computed. Empty means all.
  std::vector<Tensor> inputs = {};
  /// How many items this mean loss covers. Gradients then accumulate to the weighted mean over
  /// backward calls instead of to the sum. Weight 0 discards the call, even if it gave NaN.
  TensorOrScalar weight = {};
  /// Under `dist::DataParallel`: this is the last backward before a step, on every rank, so gradients are
  /// reduced while it runs. Otherwise the step reduces them, with the same result.
  bool sync = false;
};

/// Tensors by name, as modules, optimizers and safetensors files exchange them.
using StateDict = std::map<std::string, Tensor>;

/// Prints the values, abbreviated beyond 1,000 of them (debug/printing.cc).
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace lockstep
