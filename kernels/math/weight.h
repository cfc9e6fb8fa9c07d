#pragma once

// A backward's weight, for the kernels that add to a gradient.

#include <cmath>

#include <lockstep/kernels/math/host_device.h>

namespace lockstep::kernels {

/// The weight in device memory if there is one. The host cannot refuse a negative one, so it poisons the
/// gradient, which skips the step.
LOCKSTEP_HD double weight_or(const double* weight, double otherwise) {
  return weight == nullptr ? otherwise : *weight < 0 ? NAN : *weight;
}

/// A factor of 0 discards even NaN.
template <class T>
LOCKSTEP_HD T weighted(T incoming, T factor) {
  return factor == 0 ? 0 : incoming * factor;
}

}  // namespace lockstep::kernels
