#pragma once

#include <cstdint>
#include <cstring>

#include <lockstep/kernels/math/host_device.h>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace lockstep::kernels {

LOCKSTEP_HD uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

LOCKSTEP_HD float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/// IEEE binary16, as storage only. Conversion rounds to nearest even and overflows to infinity.
struct Half {
  uint16_t bits;

  Half() = default;

  LOCKSTEP_HD explicit Half(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
#else
    const uint32_t magnitude = bits_of(value) & 0x7fffffffU;
    uint32_t result;
    if (magnitude > 0x7f800000U) {
      result = 0x7e00;
    } else if (magnitude >= 0x477ff000U) {  // 65520 and up
      result = 0x7c00;
    } else if (magnitude < 0x38800000U) {  // subnormal: adding 0.5 makes the FPU round at 2^-24
      result = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
    } else {
      result = (magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
    }
    bits = static_cast<uint16_t>(result | (bits_of(value) >> 16 & 0x8000U));
#endif
  }

  LOCKSTEP_HD explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t shifted = (bits & 0x7fffU) << 13;
    const bool special = (bits & 0x7c00U) == 0x7c00U;
    const uint32_t magnitude = special ? shifted | 0x7f800000U : bits_of(float_of(shifted) * 0x1p112F);
    return float_of(magnitude | (bits & 0x8000U) << 16);
#endif
  }
};

/// The upper half of a float, rounded to nearest even.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  LOCKSTEP_HD explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const uint32_t all = bits_of(value);
    const bool is_nan = (all & 0x7fffffffU) > 0x7f800000U;
    bits = static_cast<uint16_t>(is_nan ? 0x7fc0U : (all + 0x7fffU + (all >> 16 & 1U)) >> 16);
#endif
  }

  LOCKSTEP_HD explicit operator float() const { return float_of(uint32_t{bits} << 16); }
};

}  // namespace lockstep::kernels
