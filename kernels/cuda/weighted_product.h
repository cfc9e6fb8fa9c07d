#pragma once

// cuBLASLt can take a product's factor from device memory, but nothing says that 0 * NaN is then 0. So a
// kernel on each side of the product undoes it if the weight turns out to be 0. Otherwise both touch no
// element.

#include <lockstep/kernels/calls/gemm.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels::cuda {

/// What a `Gemm` with factors in device memory needs around cuBLASLt.
class WeightedProduct {
 public:
  /// Before the product.
  WeightedProduct(const Gemm& call, const Stream& stream);

  /// Three numbers in the compute type, in device memory: the whole factor, 0 and 1.
  const void* scalars() const { return scalars_.data(); }

  /// After the product.
  void finish() const;

 private:
  const Gemm& call_;
  const Stream& stream_;
  Buffer scalars_;
  Buffer earlier_;  ///< room for what the product is added to
};

}  // namespace lockstep::kernels::cuda
