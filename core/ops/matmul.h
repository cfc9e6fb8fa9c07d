#pragma once

// Products of [groups, heads, rows, columns] tensors of one dtype, as attention has them. Splitting a
// projection into heads leaves them interleaved: in memory they are [groups, rows, heads, columns].

#include <lockstep/core/tensor.h>

namespace lockstep::detail {

/// a times the transpose of b.
Tensor heads_times_transposed(const char* op, const Tensor& a, const Tensor& b);
/// a times b. On the CPU the result is interleaved if `like` is, so merging its heads copies nothing.
Tensor heads_times(const char* op, const Tensor& a, const Tensor& b, const Tensor& like);

}  // namespace lockstep::detail
