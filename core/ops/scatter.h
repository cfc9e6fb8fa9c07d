#pragma once

// Sums into places that indices name, in parallel and in a fixed order. Nothing here is recorded.

#include <lockstep/core/autograd/node.h>
#include <lockstep/kernels/calls/indexing.h>

namespace lockstep::detail {

kernels::IndexedDim indexed_dim(const char* op, const Tensor& x, int dim);

/// The transpose of a gather by an i64 `index`, added to `sums`, which is in the source's compute type.
void scatter_into(const char* op, const Tensor& sums, int dim, const Tensor& index, const Tensor& source);

/// Sums grad[..., width] into the rows that `indices` name, leaving out those that are `padding`.
void sum_rows(const char* op, const Deposit& into, const Tensor& grad, const Tensor& indices,
              int64_t padding);

}  // namespace lockstep::detail
