#pragma once

#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/math/walk.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// An elementwise formula over strided arrays of any dtypes.
struct Map {
  static constexpr int kMaxInputs = 3;

  /// An array, or a constant where `data` is null.
  struct Input {
    const void* data = nullptr;
    DType dtype = DType::F32;
    double real = 0;
    int64_t integer = 0;

    template <class T>
    LOCKSTEP_HD T constant() const {
      return std::is_integral_v<T> ? static_cast<T>(integer) : static_cast<T>(real);
    }
  };

  int formula = 0;             ///< an index into `formula::Formulas`
  DType compute = DType::F32;  ///< f32, f64 or i64
  void* out = nullptr;
  DType out_dtype = DType::F32;
  Input inputs[kMaxInputs] = {};
  Walk<1 + kMaxInputs> walk = {};  ///< the output, then the inputs; not empty

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
