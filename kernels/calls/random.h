#pragma once

#include <cmath>

#include <lockstep/kernels/math/element.h>

namespace lockstep::kernels {

/// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): 128 random bits from a counter and a key.
struct Philox {
  static constexpr int kRounds = 10;
  static constexpr uint32_t kMultiplier0 = 0xD2511F53U;
  static constexpr uint32_t kMultiplier1 = 0xCD9E8D57U;
  static constexpr uint32_t kKeyStep0 = 0x9E3779B9U;
  static constexpr uint32_t kKeyStep1 = 0xBB67AE85U;

  uint32_t words[4];

  LOCKSTEP_HD Philox(uint64_t counter_low, uint64_t counter_high, uint64_t key)
      : words{uint32_t(counter_low), uint32_t(counter_low >> 32), uint32_t(counter_high),
              uint32_t(counter_high >> 32)} {
    auto key0 = uint32_t(key);
    auto key1 = uint32_t(key >> 32);
    LOCKSTEP_UNROLL
    for (int round = 0; round < kRounds; ++round, key0 += kKeyStep0, key1 += kKeyStep1) {
      const uint64_t first = uint64_t{kMultiplier0} * words[0];
      const uint64_t second = uint64_t{kMultiplier1} * words[2];
      words[0] = uint32_t(second >> 32) ^ words[1] ^ key0;
      words[1] = uint32_t(second);
      words[2] = uint32_t(first >> 32) ^ words[3] ^ key1;
      words[3] = uint32_t(first);
    }
  }

  LOCKSTEP_HD uint64_t wide(int half) const { return uint64_t{words[2 * half + 1]} << 32 | words[2 * half]; }
};

/// A generator's position, in device memory so that a captured step can draw new numbers each time.
struct RandomState {
  uint64_t seed = 0;
  uint64_t draws = 0;
};

/// Fills a contiguous array. Item i turns the Philox block (i, draws) into `per_item()` elements.
struct RandomFill {
  enum class Distribution { Uniform, Normal, Integer };

  Distribution distribution = Distribution::Uniform;
  const RandomState* state = nullptr;
  void* out = nullptr;
  DType dtype = DType::F32;
  int64_t numel = 0;
  int64_t low = 0;     ///< Integer
  uint64_t range = 1;  ///< Integer

  LOCKSTEP_HD int per_item() const {
    return dtype == DType::F64 || distribution == Distribution::Integer ? 2 : 4;
  }

  LOCKSTEP_KERNEL_CODE void operator()(int64_t i) const {
    const Philox bits(static_cast<uint64_t>(i), state->draws, state->seed);
    if (distribution == Distribution::Integer) {
      put(2 * i, static_cast<int64_t>(static_cast<uint64_t>(low) + bits.wide(0) % range));
      put(2 * i + 1, static_cast<int64_t>(static_cast<uint64_t>(low) + bits.wide(1) % range));
    } else if (dtype == DType::F64) {
      put_pair(2 * i, double(bits.wide(0) >> 11) * 0x1p-53, double(bits.wide(1) >> 11) * 0x1p-53);
    } else {
      put_pair(4 * i, unit(bits.words[0]), unit(bits.words[1]));
      put_pair(4 * i + 2, unit(bits.words[2]), unit(bits.words[3]));
    }
  }

  /// A value in [0, 1), with no more bits than the output keeps, so that it cannot round up to 1.
  LOCKSTEP_KERNEL_CODE float unit(uint32_t word) const {
    uint32_t kept = 0xffffff00U;
    if (distribution == Distribution::Uniform && dtype == DType::F16) kept = 0xffe00000U;
    if (distribution == Distribution::Uniform && dtype == DType::BF16) kept = 0xff000000U;
    return float(word & kept) * 0x1p-32F;
  }

  template <class T>
  LOCKSTEP_KERNEL_CODE void put_pair(int64_t position, T u, T v) const {
    if (distribution == Distribution::Normal) {  // Box-Muller
      const T radius = std::sqrt(-2 * std::log(1 - u));
#ifdef __CUDACC__
      sincospi(2 * v, &v, &u);  // exact range reduction, and so no stack frame
#else
      u = std::cos(T(2 * M_PI) * v);
      v = std::sin(T(2 * M_PI) * v);
#endif
      u *= radius;
      v *= radius;
    }
    put(position, u);
    put(position + 1, v);
  }

  template <class T>
  LOCKSTEP_KERNEL_CODE void put(int64_t position, T value) const {
    if (position < numel) store(out, dtype, position, value);
  }
};

/// Moves a generator on by one draw.
struct RandomAdvance {
  RandomState* state = nullptr;
  RandomState* taken = nullptr;  ///< optional: receives the draw that was passed

  LOCKSTEP_KERNEL_CODE void operator()(int64_t /*item*/) const {
    if (taken != nullptr) *taken = *state;
    ++state->draws;
  }
};

}  // namespace lockstep::kernels
