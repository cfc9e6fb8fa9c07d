#pragma once

// Tensors that fill their memory, but with their dimensions in another order than the contiguous one, as the
// heads of a projection do. Nothing here is recorded.

#include <span>

#include <lockstep/core/tensor/tensor_impl.h>

namespace lockstep::detail {

/// Uninitialised, without gaps, and with its dimensions in the order that those of `like` have in memory. The
/// last one stays innermost. `shape` has the rank of `like`.
Tensor allocate_in_order_of(const char* op, const Tensor& like, const Shape& shape, DType dtype);

/// What `cat` would give, if the parts already lie side by side in one storage. Otherwise undefined.
Tensor joined_view(std::span<const Tensor> parts, int dim);

}  // namespace lockstep::detail
