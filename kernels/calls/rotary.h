#pragma once

#include <lockstep/kernels/dtype.h>
#include <lockstep/kernels/math/walk.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// `rotary_embedding` on dense rows of an even `width`, of which there is at least one.
struct Rotary {
  enum Array { kX, kY, kAngles };

  DType dtype = DType::F32;
  int64_t width = 0;
  int64_t pairs = 0;  ///< that are rotated
  bool interleaved = false;
  bool backwards = false;  ///< rotates the other way, which is the gradient
  const void* x = nullptr;
  const void* cos = nullptr;  ///< in the compute type, and laid out as `sin`
  const void* sin = nullptr;
  void* y = nullptr;
  Walk<3> rows = {};  ///< where each row starts in each `Array`

  template <class T>
  LOCKSTEP_HD static void rotate(T& a, T& b, T cosine, T sine) {
    const T first = a * cosine - b * sine;
    b = a * sine + b * cosine;
    a = first;
  }

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
