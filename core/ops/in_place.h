#pragma once

#include <lockstep/core/autograd/node.h>

namespace lockstep::detail {

/// Refuses a destination whose memory cannot take a write.
void check_writable(const char* op, const Tensor& destination);

/// Refuses a write that autograd or the destination's layout cannot allow, and otherwise counts it.
void begin_write(const char* op, const Tensor& destination, Operands sources);

}  // namespace lockstep::detail
