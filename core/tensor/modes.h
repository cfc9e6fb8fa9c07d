#pragma once

#include <utility>

#include <lockstep/kernels/dtype.h>

namespace lockstep::detail {

/// The modes that guards set. They belong to the thread, so that no run can affect another.
struct Modes {
  bool grad = true;
  DType autocast = DType::F32;  ///< F32 is off
  bool internal = false;        ///< the ops are the library's own bookkeeping, or compute gradients
  bool tf32 = false;            ///< f32 products and convolutions may round their inputs
};

inline constinit thread_local Modes thread_modes;
inline constinit thread_local bool detecting_anomalies = false;

class [[nodiscard]] ModeGuard {
 public:
  explicit ModeGuard(Modes modes) : previous_(std::exchange(thread_modes, modes)) {}
  ModeGuard(const ModeGuard&) = delete;
  ModeGuard& operator=(const ModeGuard&) = delete;
  ~ModeGuard() { thread_modes = previous_; }

 private:
  Modes previous_;
};

/// For the library's own bookkeeping: no recording and no autocast.
inline ModeGuard plain_modes() { return ModeGuard({.grad = false, .internal = true}); }

/// Autograd cannot follow what is done with an address, so `custom_op` has to know if its backward took one.
inline constinit thread_local uint64_t addresses_taken_while_recording = 0;

}  // namespace lockstep::detail
