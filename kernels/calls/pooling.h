#pragma once

#include <lockstep/kernels/calls/sliding_window.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// Pooling and its derivatives, between dense, non-empty images and their windows. Each element that is
/// written collects its own terms, so a gradient needs no atomics and no order.
struct Pool {
  enum class Kind {
    Max,          ///< also writes `chosen`
    Select,       ///< each window takes the pixel under its chosen tap
    Spread,       ///< the transpose of that, and so the gradient of both
    Average,      ///< with padding counted as zeros
    AverageGrad,  ///< its transpose
  };

  Kind kind = Kind::Max;
  DType dtype = DType::F32;
  int64_t batch = 0;
  int64_t channels = 0;
  bool channels_last = false;
  SlidingWindow rows = {};
  SlidingWindow columns = {};
  const void* in = nullptr;
  void* out = nullptr;
  void* chosen = nullptr;  ///< a tap's number for each window, in `chosen_dtype`; laid out as the windows are

  constexpr int64_t taps() const { return rows.size * columns.size; }
  constexpr DType chosen_dtype() const { return taps() <= 256 ? DType::U8 : DType::I64; }
  /// Taps are counted in the type that is computed in, which must hold them exactly.
  constexpr bool needs_doubles() const { return dtype == DType::F64 || taps() > (1 << 24); }
  /// Whether it reads windows and writes images.
  static constexpr bool is_transposed(Kind kind) { return kind == Kind::Spread || kind == Kind::AverageGrad; }

  // One element's formula. It keeps a `value`, and in `other` either the best tap so far or a second sum,
  // which rounds more often but cannot overflow.

  template <class T>
  LOCKSTEP_HD static void start(Kind kind, T& value, T& other) {
    value = 0;
    other = kind == Kind::Max ? -1 : 0;
  }

  /// `share` is 1 / taps.
  template <class T>
  LOCKSTEP_HD static void take(Kind kind, T& value, T& other, T term, T tap, T chosen_tap, T share) {
    if (kind == Kind::Max) {
      const bool wins = (other < 0) | (term > value) | std::isnan(term);
      value = wins ? term : value;
      other = wins ? tap : other;
    } else if (kind == Kind::Select || kind == Kind::Spread) {
      value += tap == chosen_tap ? term : 0;
    } else {
      value += term;
      other += term * share;
    }
  }

  template <class T>
  LOCKSTEP_HD static T result(Kind kind, T value, T other, T count) {
    if (kind != Kind::Average && kind != Kind::AverageGrad) return value;
    return std::isfinite(value) ? value / count : other;
  }

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
