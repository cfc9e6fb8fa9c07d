#pragma once

// Statistics are computed in fp32 or wider. The result has the input's dtype, also under autocast.

#include <lockstep/core/tensor.h>

namespace lockstep {

/// Normalises over the last dimensions, whose sizes are `normalized_shape`, as are weight's and bias's.
Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5);

/// x / sqrt(mean(x^2) + eps) * weight, over the same dimensions. By default eps is the machine epsilon of the
/// type that the statistics are computed in.
Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                std::optional<double> eps = {});

struct AddNormResult {
  Tensor output;  ///< under autocast in its dtype, since a product is going to take it
  Tensor sum;
};

/// `x + residual` and its `layer_norm` in one pass, as a pre-norm transformer needs them. The two have one
/// shape, and may differ in dtype.
AddNormResult add_layer_norm(const Tensor& x, const Tensor& residual, const Shape& normalized_shape,
                             const Tensor& weight = {}, const Tensor& bias = {}, double eps = 1e-5);
/// The same with `rms_norm`.
AddNormResult add_rms_norm(const Tensor& x, const Tensor& residual, const Shape& normalized_shape,
                           const Tensor& weight = {}, std::optional<double> eps = {});

struct NormalizeOptions {
  double p = 2;
  int dim = 1;
  double eps = 1e-12;
};

/// x / max(its p-norm along `dim`, eps).
Tensor normalize(const Tensor& x, const NormalizeOptions& options = {});

struct CosineSimilarityOptions {
  int dim = 1;
  double eps = 1e-8;
};

/// The product of the two along `dim`, after broadcasting, each divided by max(its norm, eps).
Tensor cosine_similarity(const Tensor& a, const Tensor& b, const CosineSimilarityOptions& options = {});

/// x is [N, C, ...]; weight and bias are [C].
Tensor group_norm(const Tensor& x, int64_t num_groups, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);

struct BatchNormFuncOptions {
  /// Uses the batch's statistics, and updates the running ones if they are given.
  bool training = false;
  double momentum = 0.1;
  double eps = 1e-5;
  /// If given, goes up by one whenever the running statistics are updated.
  Tensor num_batches_tracked = {};
};

/// x is [N, C, ...]; the others are [C]. An empty or non-finite batch leaves the running statistics alone.
Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                  const Tensor& weight = {}, const Tensor& bias = {},
                  const BatchNormFuncOptions& options = {});

/// `relu(batch_norm(x, ...) + residual)` as one op. The residual has the shape of x, or is `{}`.
Tensor batch_norm_relu(const Tensor& x, const Tensor& residual, const Tensor& running_mean,
                       const Tensor& running_var, const Tensor& weight = {}, const Tensor& bias = {},
                       const BatchNormFuncOptions& options = {});

}  // namespace lockstep
