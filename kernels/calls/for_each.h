#pragma once

#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// Runs `body(i)` for each i below `count`, in any order. This serves kernels whose items are
/// independent, so that both backends share their whole code. Each backend's `for_each` source
/// instantiates it for every body.
template <class Body>
struct ForEach {
  int64_t count = 0;
  Body body = {};

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
