#pragma once

// Every elementwise formula, written once for both backends. T is float, double or int64_t.
// A new formula is a struct here and an entry in `Formulas` at the end.

#include <cmath>
#include <limits>

#include <lockstep/kernels/math/element.h>

namespace lockstep::kernels::formula {

enum class Kind {
  Real,       ///< integer inputs are converted to floating point
  Number,     ///< works on integers too
  Predicate,  ///< works on integers too, and gives bool
};

template <int Arity, Kind FormulaKind>
struct Traits {
  static constexpr int kArity = Arity;
  static constexpr Kind kKind = FormulaKind;
};

/// Integers wrap around, which C++ promises only for unsigned ones.
template <class T>
using Ring = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

// clang-format off
#define LOCKSTEP_APPLY template <class T> LOCKSTEP_HD static T apply

struct Copy : Traits<1, Kind::Number> { LOCKSTEP_APPLY(T x) { return x; } };
struct Neg : Traits<1, Kind::Number> { LOCKSTEP_APPLY(T x) { return T(-Ring<T>(x)); } };
struct Abs : Traits<1, Kind::Number> { LOCKSTEP_APPLY(T x) { return x <= 0 ? T(0 - Ring<T>(x)) : x; } };
struct Sign : Traits<1, Kind::Number> { LOCKSTEP_APPLY(T x) { return T(x > 0) - T(x < 0); } };
struct Floor : Traits<1, Kind::Real> { LOCKSTEP_APPLY(T x) { return std::floor(x); } };
struct Ceil : Traits<1, Kind::Real> { LOCKSTEP_APPLY(T x) { return std::ceil(x); } };
struct Round : Traits<1, Kind::Real> { LOCKSTEP_APPLY(T x) { return std::rint(x); } };
struct Exp : Traits<1, Kind::Real> { LOCKSTEP_APPLY(T x) { return std::exp(x); } };
struct Expm1 : Traits<1, Kind::Real> { LOCKSTEP_APPLY(T x) { return std::expm1(x); } };
struct Log : Traits<1, Kind::Real> { LOCKSTEP_APPLY(T x) { return std::log(x); } };
struct Log1p : Traits<1, Kind::Real> { LOCKSTEP_APPLY(T x) { return std::log1p(x); } };
struct Sqrt : Traits<1, Kind::Real> { LOCKSTEP_APPLY(T x) { return std::sqrt(x); } };
struct Rsqrt : Traits<1, Kind::Real> { LOCKSTEP_APPLY(T x) { return 1 / std::sqrt(x); } };
struct Sin : Traits<1, Kind::Real> { LOCKSTEP_APPLY(T x) { return std::sin(x); } };
struct Cos : Traits<1, Kind::Real> { LOCKSTEP_APPLY(T x) { return std::cos(x); } };
struct Erf : Traits<1, Kind::Real> { LOCKSTEP_APPLY(T x) { return std::erf(x); } };
struct Tanh : Traits<1, Kind::Real> { LOCKSTEP_APPLY(T x) { return std::tanh(x); } };
struct Sigmoid : Traits<1, Kind::Real> { LOCKSTEP_APPLY(T x) { return 1 / (1 + std::exp(-x)); } };
struct Relu : Traits<1, Kind::Number> { LOCKSTEP_APPLY(T x) { return x <= 0 ? 0 : x; } };
struct Silu : Traits<1, Kind::Real> { LOCKSTEP_APPLY(T x) { return x * Sigmoid::apply(x); } };
struct Softplus : Traits<1, Kind::Real> {
  LOCKSTEP_APPLY(T x) { return Relu::apply(x) + std::log1p(std::exp(-std::fabs(x))); }
};
struct Gelu : Traits<1, Kind::Real> {
  LOCKSTEP_APPLY(T x) { return T(0.5) * x * (1 + std::erf(x * T(M_SQRT1_2))); }
};
// (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative x.
struct GeluTanh : Traits<1, Kind::Real> {
  static constexpr double kLinear = M_2_SQRTPI * M_SQRT2;
  static constexpr double kCubic = 0.044715 * kLinear;
  LOCKSTEP_APPLY(T x) { return x * Sigmoid::apply(x * (T(kLinear) + T(kCubic) * x * x)); }
};

struct Add : Traits<2, Kind::Number> { LOCKSTEP_APPLY(T a, T b) { return T(Ring<T>(a) + Ring<T>(b)); } };
struct Sub : Traits<2, Kind::Number> { LOCKSTEP_APPLY(T a, T b) { return T(Ring<T>(a) - Ring<T>(b)); } };
struct Mul : Traits<2, Kind::Number> { LOCKSTEP_APPLY(T a, T b) { return T(Ring<T>(a) * Ring<T>(b)); } };
struct Div : Traits<2, Kind::Real> { LOCKSTEP_APPLY(T a, T b) { return a / b; } };
struct DivOrZero : Traits<2, Kind::Real> { LOCKSTEP_APPLY(T a, T b) { return b == 0 ? 0 : a / b; } };
struct Maximum : Traits<2, Kind::Number> { LOCKSTEP_APPLY(T a, T b) { return a > b || is_nan(a) ? a : b; } };
struct Minimum : Traits<2, Kind::Number> { LOCKSTEP_APPLY(T a, T b) { return a < b || is_nan(a) ? a : b; } };
struct Pow : Traits<2, Kind::Number> {
  LOCKSTEP_APPLY(T base, T exponent) {
    if constexpr (std::is_integral_v<T>) {
      if (exponent < 0 && base != 1 && base != -1) return 0;
      T result = 1;
      for (auto bits = Ring<T>(exponent); bits != 0; bits >>= 1, base = Mul::apply(base, base)) {
        if (bits & 1) result = Mul::apply(result, base);
      }
      return result;
    } else {
      return std::pow(base, exponent);
    }
  }
};

struct Equal : Traits<2, Kind::Predicate> { LOCKSTEP_APPLY(T a, T b) { return a == b; } };
struct NotEqual : Traits<2, Kind::Predicate> { LOCKSTEP_APPLY(T a, T b) { return a != b; } };
struct Less : Traits<2, Kind::Predicate> { LOCKSTEP_APPLY(T a, T b) { return a < b; } };
struct LessEqual : Traits<2, Kind::Predicate> { LOCKSTEP_APPLY(T a, T b) { return a <= b; } };

struct Where : Traits<3, Kind::Number> { LOCKSTEP_APPLY(T condition, T a, T b) { return condition != 0 ? a : b; } };
struct MulAdd : Traits<3, Kind::Real> { LOCKSTEP_APPLY(T a, T b, T c) { return a * b + c; } };
struct Product : Traits<3, Kind::Real> { LOCKSTEP_APPLY(T a, T b, T c) { return std::isinf(a * b) ? a * (b * c) : a * b * c; } };
struct Clamp : Traits<3, Kind::Number> {
  LOCKSTEP_APPLY(T x, T low, T high) { return Minimum::apply(Maximum::apply(x, low), high); }
};
// Measured from the nearer end, so that weights 0 and 1 are exact, unless the ends' distance overflows.
struct Lerp : Traits<3, Kind::Real> {
  LOCKSTEP_APPLY(T a, T b, T w) {
    if (std::isinf(b - a)) return a * (1 - w) + b * w;
    return std::fabs(w) < T(0.5) ? a + w * (b - a) : b - (b - a) * (1 - w);
  }
};
/// `x` where `gate` is positive, else `x * slope`: leaky ReLU, and every derivative of it and of ReLU.
/// A NaN gate lets `x` through, so that a NaN loss reaches the gradients and skips the step.
struct Gate : Traits<3, Kind::Real> {
  LOCKSTEP_APPLY(T x, T gate, T slope) { return gate <= 0 ? (slope == 0 ? 0 : x * slope) : x; }
};

// Fused first derivatives: the incoming gradient, then the forward's output `y` or input `x`.
struct TanhGrad : Traits<2, Kind::Real> { LOCKSTEP_APPLY(T g, T y) { return g * (1 - y * y); } };
struct SigmoidGrad : Traits<2, Kind::Real> { LOCKSTEP_APPLY(T g, T y) { return g * y * (1 - y); } };
// Where `y` has only 16 bits, 1 - y has lost most of them. These take `x` instead.
struct SigmoidGradOfInput : Traits<2, Kind::Real> {
  LOCKSTEP_APPLY(T g, T x) { const T e = std::exp(-std::fabs(x)); return g * e / ((1 + e) * (1 + e)); }
};
struct TanhGradOfInput : Traits<2, Kind::Real> {
  LOCKSTEP_APPLY(T g, T x) { return g * SigmoidGradOfInput::apply(T(4), 2 * x); }
};
struct SiluGrad : Traits<2, Kind::Real> {
  LOCKSTEP_APPLY(T g, T x) { const T s = Sigmoid::apply(x); return g * s * (1 + x * (1 - s)); }
};
struct GeluGrad : Traits<2, Kind::Real> {
  LOCKSTEP_APPLY(T g, T x) {
    const T density = std::exp(T(-0.5) * x * x) * T(0.5 * M_2_SQRTPI * M_SQRT1_2);
    return g * (T(0.5) * (1 + std::erf(x * T(M_SQRT1_2))) + x * density);
  }
};
struct GeluTanhGrad : Traits<2, Kind::Real> {
  static constexpr double kFlatBeyond = 30;  ///< the slope is 0 or 1 there, and the cube could overflow
  LOCKSTEP_APPLY(T g, T input) {
    const T x = Clamp::apply(input, T(-kFlatBeyond), T(kFlatBeyond));
    const T cubic = T(GeluTanh::kCubic) * x * x;
    const T s = Sigmoid::apply(x * (T(GeluTanh::kLinear) + cubic));
    return g * s * (1 + x * (1 - s) * (T(GeluTanh::kLinear) + 3 * cubic));
  }
};

#undef LOCKSTEP_APPLY
// clang-format on

template <class... Members>
struct List {
  template <class F>
  static constexpr int index_of() {
    static_assert((std::is_same_v<F, Members> || ...), "add the formula to `Formulas`");
    int index = 0;
    static_cast<void>(((std::is_same_v<F, Members> ? false : (++index, true)) && ...));
    return index;
  }
};

using Formulas =
    List<Copy, Neg, Abs, Sign, Floor, Ceil, Round, Exp, Expm1, Log, Log1p, Sqrt, Rsqrt, Sin, Cos, Erf, Tanh,
         Sigmoid, Relu, Silu, Softplus, Gelu, Add, Sub, Mul, Div, DivOrZero, Maximum, Minimum, Pow, Equal,
         NotEqual, Less, LessEqual, Where, MulAdd, Clamp, Lerp, Gate, TanhGrad, SigmoidGrad, SiluGrad,
         GeluGrad, GeluTanh, GeluTanhGrad, Product, SigmoidGradOfInput, TanhGradOfInput>;

/// Applies F to as many of the arguments as it takes.
template <class F, class T>
LOCKSTEP_HD T evaluate(T a, T b, T c) {
  if constexpr (F::kArity == 1) {
    return F::apply(a);
  } else if constexpr (F::kArity == 2) {
    return F::apply(a, b);
  } else {
    return F::apply(a, b, c);
  }
}

}  // namespace lockstep::kernels::formula
