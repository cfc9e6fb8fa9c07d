#pragma once

#include <lockstep/kernels/calls/for_each.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep::detail {

template <class Body>
void for_each(const char* op, Device device, int64_t count, const Body& body) {
  if (count > 0) kernels::dispatch(op, device, kernels::ForEach<Body>{count, body});
}

}  // namespace lockstep::detail
