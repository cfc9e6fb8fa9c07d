#pragma once

#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// Reduces contiguous [outer, length, inner] to [outer, inner], deterministically. No size is zero.
struct Reduce {
  enum class Op { Sum, SumOfSquares, Max, Min, ArgMax, ArgMin };

  Op op = Op::Sum;
  const void* in = nullptr;
  DType in_dtype = DType::F32;
  void* out = nullptr;
  DType out_dtype = DType::F32;
  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = 1;
  double divisor = 1;  ///< of floating-point sums, which turns them into means
  bool root = false;   ///< takes the square root of that, which can fit the dtype where the sum does not

  LOCKSTEP_HD bool sums() const { return op == Op::Sum || op == Op::SumOfSquares; }

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

/// The running state of a sum. Like `Extreme`, it is made from one element and merged in a fixed order.
/// T is int64_t, or double for elements of up to 32 bits: their sums and squares cannot leave its range, and
/// equal ones add up exactly.
template <class T>
struct Total {
  using Value = T;
  T value;

  LOCKSTEP_HD static Total none() { return {0}; }
  LOCKSTEP_HD static Total of(Reduce::Op op, T x, int64_t /*index*/) {
    return {op == Reduce::Op::Sum ? x : x * x};
  }
  LOCKSTEP_HD static Total merge(Reduce::Op /*op*/, Total a, Total b) { return {a.value + b.value}; }
  LOCKSTEP_HD T result(const Reduce& call) const {
    if constexpr (std::is_integral_v<T>) {
      return value;
    } else {
      return call.root ? std::sqrt(value / call.divisor) : value / call.divisor;
    }
  }
  LOCKSTEP_HD void write(const Reduce& call, int64_t position) const {
    store(call.out, call.out_dtype, position, result(call));
  }
};

/// The same for f64 elements, for which there is no wider type. They are also summed scaled down and scaled
/// up, and one of those sums stands in if the plain one has overflowed or underflowed.
struct ScaledTotals {
  using Value = double;
  using Sum = Total<double>;
  static constexpr double kUp = 0x1p600;
  static constexpr double kDown = 0x1p-600;
  Sum plain, down, up;

  LOCKSTEP_HD static ScaledTotals none() { return {}; }
  LOCKSTEP_HD static ScaledTotals of(Reduce::Op op, double x, int64_t /*index*/) {
    return {Sum::of(op, x, 0), Sum::of(op, x * kDown, 0), Sum::of(op, x * kUp, 0)};
  }
  LOCKSTEP_HD static ScaledTotals merge(Reduce::Op op, ScaledTotals a, ScaledTotals b) {
    return {Sum::merge(op, a.plain, b.plain), Sum::merge(op, a.down, b.down), Sum::merge(op, a.up, b.up)};
  }
  LOCKSTEP_HD void write(const Reduce& call, int64_t position) const {
    const bool squared = call.op == Reduce::Op::SumOfSquares && !call.root;
    const double result = !std::isfinite(plain.value) ? down.result(call) * kUp * (squared ? kUp : 1)
                          : call.root && plain.value < 0x1p-900 ? up.result(call) * kDown
                                                                : plain.result(call);
    store(call.out, call.out_dtype, position, result);
  }
};

/// The state of a sum of elements whose compute type is T.
template <class T>
using TotalOf = std::conditional_t<std::is_same_v<T, double>, ScaledTotals,
                                   Total<std::conditional_t<std::is_integral_v<T>, int64_t, double>>>;

/// The largest or smallest element and its index. NaN beats every number, and the first of equals wins.
template <class T>
struct Extreme {
  using Value = T;
  T value;
  int64_t index;

  LOCKSTEP_HD static Extreme none() { return {0, -1}; }
  LOCKSTEP_HD static Extreme of(Reduce::Op /*op*/, T x, int64_t at) { return {x, at}; }

  LOCKSTEP_HD static Extreme merge(Reduce::Op op, Extreme a, Extreme b) {
    bool first;
    if (a.index < 0 || b.index < 0) {
      first = b.index < 0;
    } else if (a.value == b.value || (is_nan(a.value) && is_nan(b.value))) {
      first = a.index < b.index;
    } else {
      const bool largest = op == Reduce::Op::Max || op == Reduce::Op::ArgMax;
      first = is_nan(a.value) || (largest ? a.value > b.value : a.value < b.value);
    }
    return {first ? a.value : b.value, first ? a.index : b.index};
  }

  LOCKSTEP_HD void write(const Reduce& call, int64_t position) const {
    if (call.op == Reduce::Op::ArgMax || call.op == Reduce::Op::ArgMin) {
      static_cast<int64_t*>(call.out)[position] = index;
    } else {
      store(call.out, call.out_dtype, position, value);
    }
  }
};

}  // namespace lockstep::kernels
