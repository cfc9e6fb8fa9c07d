#pragma once

// An op that saves a tensor for its gradient normally makes a later write to it an error. A mask is
// different: programs refill one buffer for each microbatch, and it can be too large to copy at every layer.
// So it is saved as a snapshot, which is copied only if a write really comes.

#include <lockstep/core/tensor/tensor_impl.h>

namespace lockstep::detail {

/// A handle to `x`, in the same place in the graph, that keeps today's values. Undefined if `x` is.
Tensor snapshot_of(const Tensor& x);

/// Before a write to `x`: gives each snapshot of its storage a copy of its own.
void preserve_snapshots(const char* op, const Tensor& x);

}  // namespace lockstep::detail
