#pragma once

#include <bitset>

#include <lockstep/core/tensor.h>
#include <lockstep/kernels/calls/reduce.h>

namespace lockstep::detail {

/// Which dimensions of a shape are reduced.
class Axes {
 public:
  /// No `dims` means all.
  Axes(const char* op, const Shape& shape, const Dims& dims);

  bool contains(int dim) const { return reduced_[dim]; }
  /// How many elements go into each result.
  int64_t count() const;
  Shape result_shape(bool keepdim) const;

 private:
  Shape shape_;
  std::bitset<Shape::kMaxRank> reduced_;
};

/// Not recorded. With nothing to reduce a sum is 0 / `divisor`, and an extreme is an error.
/// With `root`, the result is the square root of that sum.
Tensor reduce(const char* op, kernels::Reduce::Op kind, const Tensor& x, const Axes& axes, bool keepdim,
              DType dtype, double divisor = 1, bool root = false);

}  // namespace lockstep::detail
