#pragma once

// The C++ type behind each dtype, and conversion between them.

#include <cmath>
#include <type_traits>

#include <lockstep/kernels/dtype.h>
#include <lockstep/kernels/math/half.h>

namespace lockstep::kernels {

template <class T>
constexpr bool kIs16Bit = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

/// Arithmetic is done in one of three types: float, double or int64_t.
template <class T>
using Compute = std::conditional_t<kIs16Bit<T>, float, std::conditional_t<std::is_integral_v<T>, int64_t, T>>;

constexpr DType compute_dtype(DType dtype) {
  if (!is_floating_point(dtype)) return DType::I64;
  return dtype == DType::F64 ? DType::F64 : DType::F32;
}

template <class T>
constexpr DType kComputeDType = std::is_same_v<T, float>    ? DType::F32
                                : std::is_same_v<T, double> ? DType::F64
                                                            : DType::I64;

template <class To, class From>
LOCKSTEP_HD To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (kIs16Bit<From>) {
    return convert<To>(static_cast<float>(value));
  } else if constexpr (kIs16Bit<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != 0;
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    // C++ leaves NaN and huge values undefined, and the two backends would disagree on them.
    return static_cast<To>(std::fabs(value) < From(0x1p63) ? static_cast<int64_t>(value) : INT64_MIN);
  } else {
    return static_cast<To>(value);
  }
}

/// Calls `body(T{})` with the type that stores `dtype`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
LOCKSTEP_HD auto visit_dtype(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::F32:
      return body(float{});
    case DType::F16:
      return body(Half{});
    case DType::BF16:
      return body(BFloat16{});
    case DType::F64:
      return body(double{});
    case DType::I64:
      return body(int64_t{});
    case DType::I32:
      return body(int32_t{});
    case DType::U8:
      return body(uint8_t{});
    default:
      return body(bool{});
  }
}

/// Calls `body(T{})` with the type that stores a floating-point `dtype`.
template <class Body>
void visit_floating(DType dtype, const Body& body) {
  visit_dtype(dtype, [&]<class T>(T zero) {
    if constexpr (!std::is_integral_v<T>) body(zero);
  });
}

/// Calls `body(T{})` with the type in which `dtype` is computed.
template <class Body>
void visit_compute(DType dtype, const Body& body) {
  if (!is_floating_point(dtype)) return body(int64_t{});
  return dtype == DType::F64 ? body(double{}) : body(float{});
}

/// Reads one element whose type is known only at run time.
template <class T>
LOCKSTEP_HD T load(const void* data, DType dtype, int64_t offset) {
  return visit_dtype(dtype,
                     [=](auto zero) { return convert<T>(static_cast<const decltype(zero)*>(data)[offset]); });
}

template <class T>
LOCKSTEP_HD void store(void* data, DType dtype, int64_t offset, T value) {
  visit_dtype(
      dtype, [=](auto zero) { static_cast<decltype(zero)*>(data)[offset] = convert<decltype(zero)>(value); });
}

template <class T>
LOCKSTEP_HD bool is_nan(T value) {
  if constexpr (std::is_integral_v<T>) {
    return false;
  } else {
    return std::isnan(value);
  }
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

/// The address `count` elements past `data`.
inline const void* advance(const void* data, DType dtype, int64_t count) {
  return static_cast<const char*>(data) + count * element_size(dtype);
}
inline void* advance(void* data, DType dtype, int64_t count) {
  return static_cast<char*>(data) + count * element_size(dtype);
}

}  // namespace lockstep::kernels
