#pragma once

#include <lockstep/kernels/device.h>
#include <lockstep/kernels/runtime/config.h>
#include <lockstep/kernels/runtime/runtime.h>
#include <lockstep/kernels/runtime/trace.h>

namespace lockstep::kernels {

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
