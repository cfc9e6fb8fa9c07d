#pragma once

// Elementwise ops, with NumPy's broadcasting and PyTorch's type promotion.

#include <lockstep/core/tensor.h>

namespace lockstep {

Tensor operator-(const Tensor& x);
Tensor operator+(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator-(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator*(const TensorOrScalar& a, const TensorOrScalar& b);
/// True division, also for integers.
Tensor operator/(const TensorOrScalar& a, const TensorOrScalar& b);

// In place, and so not for tensors in a graph: there, write `a = a + b`.
inline Tensor operator+=(const Tensor& a, const TensorOrScalar& b) { return a.add_(b); }
inline Tensor operator-=(const Tensor& a, const TensorOrScalar& b) { return a.sub_(b); }
inline Tensor operator*=(const Tensor& a, const TensorOrScalar& b) { return a.mul_(b); }
inline Tensor operator/=(const Tensor& a, const TensorOrScalar& b) { return a.div_(b); }

// These give bool tensors.
Tensor operator==(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator!=(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator<(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator<=(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator>(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator>=(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor isnan(const Tensor& x);
Tensor isfinite(const Tensor& x);

// Logic on bool tensors.
Tensor operator~(const Tensor& x);
Tensor operator&(const Tensor& a, const Tensor& b);
Tensor operator|(const Tensor& a, const Tensor& b);

Tensor pow(const TensorOrScalar& base, const TensorOrScalar& exponent);
/// NaN wins. Equal values share the gradient.
Tensor maximum(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor minimum(const TensorOrScalar& a, const TensorOrScalar& b);
/// `a` where the bool `condition` holds, else `b`. A finite number stays finite, as in `masked_fill`.
Tensor where(const Tensor& condition, const TensorOrScalar& a, const TensorOrScalar& b);
/// Either bound may be `{}`.
Tensor clamp(const Tensor& x, const TensorOrScalar& min, const TensorOrScalar& max = {});
/// start + weight * (end - start).
Tensor lerp(const Tensor& start, const Tensor& end, const TensorOrScalar& weight);

Tensor abs(const Tensor& x);
Tensor sign(const Tensor& x);
Tensor floor(const Tensor& x);
Tensor ceil(const Tensor& x);
/// Halves go to the even neighbour.
Tensor round(const Tensor& x);
Tensor square(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor reciprocal(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor expm1(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor erf(const Tensor& x);

}  // namespace lockstep
