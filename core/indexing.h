#pragma once

#include <lockstep/core/tensor.h>

namespace lockstep {

/// The rows of `weight` that `indices` name. Row `padding_idx` receives no gradient. The gradient is
/// deterministic: its bits depend on neither the device nor the number of threads.
Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<int64_t> padding_idx = {});

// These three return a changed copy of x. The index is as for `Tensor::gather`, and no larger than the
// source.

/// Writes the source's elements, or a number, to the places along `dim` that `index` names. Where several
/// name the same place, the last one wins and alone gets a gradient.
Tensor scatter(const Tensor& x, int dim, const Tensor& index, const TensorOrScalar& source);
/// Adds them instead, in a fixed order.
Tensor scatter_add(const Tensor& x, int dim, const Tensor& index, const Tensor& source);

struct IndexAddOptions {
  double alpha = 1;
};

/// Adds `alpha` times entry i of the source's `dim` to entry `index[i]` of x's.
Tensor index_add(const Tensor& x, int dim, const Tensor& index, const Tensor& source,
                 const IndexAddOptions& options = {});

// Where a result's shape depends on the values, the call waits for the device, and is an error in a
// `CudaGraph`.

/// i64, with one more dimension. By default there are as many classes as the largest label needs, which
/// waits.
Tensor one_hot(const Tensor& labels, int64_t num_classes = -1);
/// [count, x.dim()]: the indices of the elements that are not 0, in row-major order. It waits.
Tensor nonzero(const Tensor& x);
/// A vector of the elements where the bool `mask` is true, after broadcasting the two. It waits.
Tensor masked_select(const Tensor& x, const Tensor& mask);

}  // namespace lockstep
