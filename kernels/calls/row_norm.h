#pragma once

// Layer norm and RMS norm in one pass each way, together with the sums and casts around them in a
// transformer. They give what `Normalize` and `NormalizeGrad` do, which serve where these do not run.

#include <lockstep/kernels/calls/normalize.h>

namespace lockstep::kernels {

/// A contiguous array of the norm's shape, in any dtype that has its compute type. It may be null.
struct NormArray {
  void* data = nullptr;
  DType dtype = DType::F32;
};

struct RowNorm {
  /// A GPU keeps a row in registers, in packs of `kPack`.
  static constexpr int kPack = 4;
  static constexpr int64_t kMostColumns = 4096;

  Normalize norm = {};  ///< with layer norm's geometry; its `y` may be null
  /// If they are given, `norm.x` is written as their sum.
  NormArray terms[2] = {};
  NormArray narrow_y = {};

  template <class... T>
  static bool runs_on(Device device, const Normalize& norm, const T*... arrays) {
    const int64_t columns = norm.geometry.channels;
    const auto aligned = [](const auto*... all) {
      return (reinterpret_cast<uintptr_t>(all) | ...) % 16 == 0;
    };
    return device.is_cpu() || (norm.dtype != DType::F64 && columns % kPack == 0 && columns <= kMostColumns &&
                               aligned(norm.x, norm.weight, norm.bias, arrays...));
  }

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

/// Either `dx`, or `dweight` together with `dbias`, may be null.
struct RowNormGrad {
  Normalize forward = {};
  NormArray dy = {};
  const void* waiting =
      nullptr;  ///< optional, as `dx`: the gradient that x has from elsewhere, which is added
  void* dx = nullptr;
  NormArray narrow_dx = {};
  void* dweight = nullptr;
  void* dbias = nullptr;

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
