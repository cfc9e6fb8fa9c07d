#pragma once

// The processor's widest vector, for loops whose sums the compiler would not keep in registers by itself.

#include <cstdint>
#include <cstring>

namespace lockstep::kernels::cpu {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
constexpr int64_t kLanes = kVectorBytes / sizeof(T);

template <class T>
struct Simd {
  using Vector [[gnu::vector_size(kVectorBytes)]] = T;

  // At any alignment.
  static Vector load(const T* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
  }
  static void store(T* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }
};

}  // namespace lockstep::kernels::cpu
