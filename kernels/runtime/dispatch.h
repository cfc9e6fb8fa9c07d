#pragma once

#include <lockstep/kernels/device.h>
#include <lockstep/kernels/runtime/config.h>
#include <lockstep/kernels/runtime/runtime.h>
#include <lockstep/kernels/runtime/trace.h>

namespace lockstep::kernels {

/// Whether `device` can run such a call. One that only some can says so in a static `supports(Device)`.
template <class Call>
bool supports(Device device) {
  if constexpr (requires { Call::supports(device); }) return Call::supports(device);
  return true;
}

/// The one way into a backend. A call is a plain struct of checked arguments and allocated outputs,
/// with an `on_cpu` and an `on_cuda` that the two backend folders define. A profiler counts it for `op`.
template <class Call>
void dispatch(const char* op, Device device, const Call& call) {
  const Span span(SpanKind::Kernel, op, device);
  if constexpr (kWithCuda) {
    if (device.is_cuda()) return call.on_cuda(cuda::activate(device));
  }
  call.on_cpu();
}

}  // namespace lockstep::kernels
