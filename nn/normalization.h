#pragma once

#include <lockstep/core/normalization.h>
#include <lockstep/nn/module.h>

namespace lockstep::nn {

struct BatchNormOptions {
  double eps = 1e-5;
  double momentum = 0.1;
  bool affine = true;
  bool track_running_stats = true;
};

/// What `BatchNorm1d` and `BatchNorm2d` share.
class BatchNorm : public detail::HookedLayer {
 public:
  Tensor operator()(const Tensor& x) const;
  /// `relu((*this)(x) + residual)` as one op, which is faster.
  Tensor with_relu(const Tensor& x, const Tensor& residual = {}) const;

  Tensor& weight;
  Tensor& bias;
  Tensor& running_mean;
  Tensor& running_var;
  Tensor& num_batches_tracked;

 protected:
  BatchNorm(int spatial_dims, int64_t num_features, const BatchNormOptions& options);

 private:
  /// Refuses an input of the wrong rank.
  BatchNormFuncOptions options_for(const Tensor& x) const;

  int spatial_dims_;
  BatchNormOptions options_;
};

/// For [N, C] or [N, C, L].
class BatchNorm1d : public BatchNorm {
 public:
  explicit BatchNorm1d(int64_t num_features, const BatchNormOptions& options = {})
      : BatchNorm(1, num_features, options) {}
};

/// For [N, C, H, W].
class BatchNorm2d : public BatchNorm {
 public:
  explicit BatchNorm2d(int64_t num_features, const BatchNormOptions& options = {})
      : BatchNorm(2, num_features, options) {}
};

struct GroupNormOptions {
  double eps = 1e-5;
  bool affine = true;
};

class GroupNorm : public detail::HookedLayer {
 public:
  GroupNorm(int64_t num_groups, int64_t num_channels, const GroupNormOptions& options = {});
  Tensor operator()(const Tensor& x) const;

  Tensor& weight;
  Tensor& bias;

 private:
  int64_t num_groups_;
  double eps_;
};

struct LayerNormOptions {
  double eps = 1e-5;
  bool elementwise_affine = true;
  bool bias = true;
};

class LayerNorm : public detail::HookedLayer {
 public:
  explicit LayerNorm(const Shape& normalized_shape, const LayerNormOptions& options = {});
  Tensor operator()(const Tensor& x) const;

  Tensor& weight;
  Tensor& bias;

 private:
  Shape normalized_shape_;
  double eps_;
};

struct RMSNormOptions {
  /// By default as in `rms_norm`.
  std::optional<double> eps = {};
  bool elementwise_affine = true;
};

class RMSNorm : public detail::HookedLayer {
 public:
  explicit RMSNorm(const Shape& normalized_shape, const RMSNormOptions& options = {});
  Tensor operator()(const Tensor& x) const;

  Tensor& weight;

 private:
  Shape normalized_shape_;
  std::optional<double> eps_;
};

}  // namespace lockstep::nn
