#pragma once

// What the norms over rows (row_norm.cc) and batch norm (batch_norm.cc) take from the general ones
// (normalization.cc).

#include <lockstep/core/autograd/node.h>
#include <lockstep/kernels/calls/normalize.h>

namespace lockstep::detail {

/// A norm's node has these inputs, and saves the first two and then its statistics.
enum NormInput { kNormInput, kNormWeight, kNormBias };
constexpr int kNormStatistics = 2;

struct Norm {
  kernels::NormGeometry geometry;
  double eps;
  bool centred = true;
};

void check_norm_arguments(const char* op, const Tensor& x, const Shape& channels, const Tensor& weight,
                          const Tensor& bias, double eps);

/// For x[N, C, ...]. No `groups` means batch norm.
kernels::NormGeometry channel_geometry(const char* op, const Tensor& x, int64_t groups);
/// `x`, dense and in the order that the kernels expect of that geometry.
Tensor in_order_of(const kernels::NormGeometry& geometry, const Tensor& x);

/// A weight or a bias as the kernels take it for an input of `dtype`: flat, dense and in the compute type.
Tensor channel_values(const Tensor& values, DType dtype);
Tensor allocate_norm_statistics(const char* op, const Norm& norm, const Tensor& x);
kernels::Normalize norm_call(const Norm& norm, const Tensor& x, const Tensor& weight,
                             const Tensor& statistics);

struct Normalized {
  Tensor output;
  Tensor statistics;  ///< undefined for an empty input
};

/// Recorded, for any geometry, dtype and size.
Normalized normalize(const char* op, const Norm& norm, const Tensor& input, const Tensor& given_weight,
                     const Tensor& given_bias);
/// Its gradient function, which can be differentiated again.
void norm_backward(GradContext& ctx, const char* op, const Norm& norm, const Tensor& incoming);

}  // namespace lockstep::detail
