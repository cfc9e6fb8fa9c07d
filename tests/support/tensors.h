// Test data, on the device under test, and its way to and from plain loops.
#pragma once

#include <array>
#include <functional>
#include <limits>
#include <vector>

#include <lockstep/nn/module.h>

#include "support/device.h"

namespace lockstep::test {

using enum DType;
using In = const Tensor&;
using Tensors = std::vector<Tensor>;
using Values = std::vector<double>;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr std::array kFloatingTypes{F64, F32, F16, BF16};
inline constexpr std::array kAllTypes{Bool, U8, I32, I64, F16, BF16, F32, F64};

Tensor vec(const Values& values, DType dtype = F32);
/// A vector that requires a gradient.
Tensor leaf(const Values& values, DType dtype = F32);
/// The same, holding `gradient`.
Tensor leaf_with_grad(const Values& values, const Values& gradient, DType dtype = F32);
/// 0, 1, 2 and so on in row-major order.
Tensor counting(const Shape& shape, DType dtype = F32);

// Random data that owes nothing to the library's generator, and is the same in every run.

void restart_samples();
Tensor sample(const Shape& shape, DType dtype = F64, double low = -1, double high = 1);
/// Between 0.5 and 2.
Tensor positive(const Shape& shape, DType dtype = F64);
/// From `low` up to, but not including, `high`.
Tensor integers(const Shape& shape, int64_t low, int64_t high, DType dtype = I64);

// Copies in other layouts. The memory around the elements is NaN where the dtype has one.

/// Contiguous and aligned.
inline Tensor packed(const Tensor& x) { return x.detach().clone(); }
/// With a gap after every element.
Tensor strided(const Tensor& x);
/// In column-major order.
Tensor transposed(const Tensor& x);
/// Contiguous, but one element past an aligned address.
Tensor misaligned(const Tensor& x);
/// Opted in to that format, if it has four dimensions.
Tensor channels_last(const Tensor& x);

Values values(const Tensor& x);
/// A copy of the module's state, which later training leaves as it is.
StateDict snapshot(const nn::Module& module);

/// A host copy that can be indexed. As in broadcasting, it ignores extra leading indices and those of
/// dimensions of size 1.
class Array {
 public:
  explicit Array(const Tensor& x) : shape_(x.shape()), values_(values(x)) {}
  double operator()(const Shape& index) const;

 private:
  Shape shape_;
  Values values_;
};

/// Visits every index in row-major order.
void for_each_index(const Shape& shape, const std::function<void(const Shape& index)>& visit);
/// An f64 tensor on the CPU, from a formula for its elements.
Tensor tabulate(const Shape& shape, const std::function<double(const Shape& index)>& element);

}  // namespace lockstep::test
