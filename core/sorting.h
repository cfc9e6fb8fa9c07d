#pragma once

#include <lockstep/core/tensor.h>

namespace lockstep {

// Equal values keep their order, and NaN counts as the largest value.

struct SortOptions {
  bool descending = false;
};

ValuesAndIndices sort(const Tensor& x, int dim = -1, const SortOptions& options = {});
Tensor argsort(const Tensor& x, int dim = -1, const SortOptions& options = {});

struct TopkOptions {
  bool largest = true;
};

/// The first `k` of the sort, with the largest first, or without `largest` the smallest.
ValuesAndIndices topk(const Tensor& x, int64_t k, int dim = -1, const TopkOptions& options = {});

}  // namespace lockstep
