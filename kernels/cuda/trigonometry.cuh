#pragma once

// Sine and cosine in registers. CUDA's own reduce a large argument in an array in local memory, which every
// kernel that calls them has to reserve.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include <lockstep/kernels/math/formulas.h>

namespace lockstep::kernels::cuda {

/// quarters * pi/2 + rest, where |rest| is at most about pi/4. Only the low two bits of `quarters` count.
template <class T>
struct Angle {
  int quarters;
  T rest;
};

/// Payne and Hanek's reduction, for a finite x >= 1. Of 2/pi it needs only 192 bits: earlier ones add whole
/// turns, and later ones are too small to matter.
LOCKSTEP_KERNEL_CODE Angle<double> reduce_large_angle(double x) {
  // The binary point follows the first word.
  static constexpr uint64_t kTwoOverPi[] = {
      0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
      0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484, 0xe99c7026b45f7e41,
      0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7,
      0x4f463f669e5fea2d, 0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab};
  int exponent = 0;
  const __uint128_t mantissa = static_cast<uint64_t>(std::frexp(x, &exponent) * 0x1p53);
  const int first_bit = exponent + 9;  // the one whose product with the mantissa's last bit is half a turn
  const auto times_word = [&](int i) {
    const uint64_t* words = kTwoOverPi + first_bit / 64 + i;
    return mantissa * (words[0] << (first_bit % 64) | words[1] >> 1 >> (63 - first_bit % 64));
  };
  const __uint128_t turns = (times_word(0) << 64) + times_word(1) + (times_word(2) >> 64);
  const bool round_up = (turns >> 125 & 1) != 0;
  const __uint128_t distance = round_up ? -(turns << 2) : turns << 2;
  const double rest = (static_cast<double>(static_cast<uint64_t>(distance >> 64)) +
                       static_cast<double>(static_cast<uint64_t>(distance)) * 0x1p-64) *
                      (M_PI_2 * 0x1p-64);
  return {static_cast<int>(turns >> 126) + (round_up ? 1 : 0), round_up ? -rest : rest};
}

/// For a finite x >= 0. Cody and Waite's reduction, with pi/2 in three parts, serves ordinary arguments.
template <class T>
LOCKSTEP_KERNEL_CODE Angle<T> reduce_angle(T x) {
  constexpr bool kFloat = std::is_same_v<T, float>;
  if (x >= T(kFloat ? 0x1p16 : 0x1p31)) {
    const Angle<double> angle = reduce_large_angle(x);
    return {angle.quarters, static_cast<T>(angle.rest)};
  }
  const T quarters = std::rint(x * T(M_2_PI));
  x = std::fma(-quarters, T(M_PI_2), x);
  x = std::fma(-quarters, T(kFloat ? -0x1.777a5cp-25 : 0x1.1a62633145c07p-54), x);
  x = std::fma(-quarters, T(kFloat ? -0x1.ee59dap-50 : -0x1.f1976b7ed8fbcp-110), x);
  return {static_cast<int>(quarters), x};
}

constexpr double factorial(int n) { return n == 0 ? 1 : n * factorial(n - 1); }

/// 1/N! - square/(N + 2)! + ..., as far as T can tell for angles up to pi/4.
template <int N, class T>
LOCKSTEP_KERNEL_CODE T taylor_tail(T square) {
  constexpr T kTerm = T(1 / factorial(N));
  if constexpr (N >= (std::is_same_v<T, float> ? 9 : 16)) {
    return kTerm;
  } else {
    return std::fma(-square, taylor_tail<N + 2>(square), kTerm);
  }
}

/// sin(|x| + quarters * pi/2).
template <class T>
LOCKSTEP_KERNEL_CODE T shifted_sine(T x, int quarters) {
  if (!std::isfinite(x)) return x * 0;
  const Angle<T> angle = reduce_angle(std::fabs(x));
  quarters += angle.quarters;
  const T square = angle.rest * angle.rest;
  const T value = (quarters & 1) != 0 ? taylor_tail<0>(square)
                                      : std::fma(-square * angle.rest, taylor_tail<3>(square), angle.rest);
  return (quarters & 2) != 0 ? -value : value;
}

/// `formula::evaluate`, with this sine and cosine.
template <class F, class T>
LOCKSTEP_KERNEL_CODE T evaluate_in_registers(T a, T b, T c) {
  if constexpr (std::is_same_v<F, formula::Sin>) {
    return shifted_sine(a, std::signbit(a) ? 2 : 0);
  } else if constexpr (std::is_same_v<F, formula::Cos>) {
    return shifted_sine(a, 1);
  } else {
    return formula::evaluate<F>(a, b, c);
  }
}

}  // namespace lockstep::kernels::cuda
