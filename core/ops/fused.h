#pragma once

// A fused kernel is fast, but autograd cannot see into it. So each has an equivalent in plain ops, which
// serves as its higher derivative, as its fallback on a device that lacks the kernel, and as its oracle in
// the tests.

#include <lockstep/core/tensor/modes.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep::detail {

/// For a gradient: `fused(arguments...)`, which runs the kernel `Call`, unless the result must be
/// differentiable (under `create_graph`) or `device` lacks that kernel; then `plain(arguments...)`.
template <class Call, class Fused, class Plain, class... Arguments>
auto fused_or_plain(Device device, const Fused& fused, const Plain& plain, Arguments&&... arguments) {
  return !thread_modes.grad && kernels::supports<Call>(device) ? fused(arguments...) : plain(arguments...);
}

}  // namespace lockstep::detail
