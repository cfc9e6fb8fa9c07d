#pragma once

#include <cstdint>

#include <lockstep/kernels/math/host_device.h>

namespace lockstep::kernels {

/// The first out-of-range index that a kernel met. A device-side assert would end the process, so
/// kernels note the index here and carry on, and the host raises the error when it next looks.
struct Fault {
  int pending = 0;
  const char* op = nullptr;  ///< a host string literal, never followed on the device
  int64_t value = 0;
  int64_t bound = 0;

  LOCKSTEP_KERNEL_CODE void report(const char* in_op, int64_t bad_value, int64_t its_bound) {
#ifdef __CUDACC__
    if (atomicExch(&pending, 1) != 0) return;
#else
    if (__atomic_exchange_n(&pending, 1, __ATOMIC_RELAXED) != 0) return;
#endif
    op = in_op;
    value = bad_value;
    bound = its_bound;
  }

  [[noreturn]] void raise() const;
};

}  // namespace lockstep::kernels
