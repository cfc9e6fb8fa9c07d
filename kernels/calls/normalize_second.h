#pragma once

#include <lockstep/kernels/calls/normalize.h>
#include <lockstep/kernels/math/host_device.h>

namespace lockstep::kernels {

/// The gradients of `NormalizeGrad`'s dx by its x, dy and weight, given u, the gradient that reaches dx. Each
/// result may be null.
struct NormalizeSecondGrad {
  Normalize forward = {};
  const void* dy = nullptr;
  const void* u = nullptr;
  void* by_x = nullptr;
  void* by_dy = nullptr;
  void* by_weight = nullptr;

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

/// Over one set, with z the normalised x and g = dy * weight: first the sums of these terms, then their
/// means.
///
/// dx is s * P(g), where s = 1 / deviation and P(v) = v - mean(v) - z * mean(v * z). P is symmetric, so the
/// gradient by g is s * P(u). That by x comes from s and z.
template <class C>
struct SecondMoments {
  C u, uz, g, gz, ug;

  LOCKSTEP_HD friend SecondMoments operator+(const SecondMoments& a, const SecondMoments& b) {
    return {a.u + b.u, a.uz + b.uz, a.g + b.g, a.gz + b.gz, a.ug + b.ug};
  }

  LOCKSTEP_HD SecondMoments means(const Normalize& call) const {
    const auto n = static_cast<C>(call.geometry.set_size());
    return {call.centred ? u / n : 0, uz / n, call.centred ? g / n : 0, gz / n, ug / n};
  }

  LOCKSTEP_HD C by_g(C s, C z, C u_here) const { return s * (u_here - u - z * uz); }

  LOCKSTEP_HD C by_x(C s, C z, C u_here, C g_here) const {
    return -s * (s * (z * (ug - u * g - 3 * uz * gz) + gz * (u_here - u) + uz * (g_here - g)));
  }
};

}  // namespace lockstep::kernels
