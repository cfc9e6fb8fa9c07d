#pragma once

#include <cstdint>

#include <lockstep/kernels/math/host_device.h>

namespace lockstep::kernels::cuda {

/// The widest load or store of one thread.
constexpr int kPackBytes = 16;

/// Whether every array starts on a pack. A null pointer does.
template <class... T>
LOCKSTEP_HD bool aligned(const T*... arrays) {
  return (reinterpret_cast<uintptr_t>(arrays) | ...) % kPackBytes == 0;
}

/// The largest power of two, up to the power of two `limit`, that divides the address and all `steps`.
template <class... Steps>
uint32_t alignment_of(uint32_t limit, const void* data, Steps... steps) {
  const uintptr_t bits = ((reinterpret_cast<uintptr_t>(data) | limit) | ... | static_cast<uintptr_t>(steps));
  return static_cast<uint32_t>(bits & -bits);
}

}  // namespace lockstep::kernels::cuda
