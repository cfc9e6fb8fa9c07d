#pragma once

#include <lockstep/kernels/calls/random.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// Which elements of a contiguous array survive dropout. Element i is decided by word i % 4 of the Philox
/// block (i / 4, draws), so a mask is computed again wherever it is needed and never stored.
struct DropoutMask {
  const RandomState* state = nullptr;
  uint32_t threshold = 0;  ///< for the top 24 bits of a word
  double scale = 0;        ///< of the survivors

  DropoutMask() = default;
  DropoutMask(const RandomState* draw, double p)
      : state(draw),
        threshold(static_cast<uint32_t>(std::ceil(static_cast<float>(1 - p) * 0x1p24F))),
        scale(p < 1 ? 1 / (1 - p) : 0) {}

  template <class T>
  LOCKSTEP_HD T apply(uint32_t word, T value) const {
    return word >> 8 < threshold ? value * static_cast<T>(scale) : 0;
  }
};

/// Applies a mask to a contiguous, non-empty array. It is also its own gradient.
struct Dropout {
  DType dtype = DType::F32;
  int64_t numel = 0;
  DropoutMask mask = {};
  const void* x = nullptr;
  void* y = nullptr;

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
