#include <lockstep/core/activations.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/normalization.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/nn/normalization.h>

namespace lockstep::nn {
namespace {

Tensor filled_if(bool wanted, const Shape& shape, const TensorOrScalar& value) {
  return wanted ? full(shape, value) : Tensor();
}

}  // namespace

BatchNorm::BatchNorm(int spatial_dims, int64_t num_features, const BatchNormOptions& options)
    : weight(parameter("weight", filled_if(options.affine, num_features, 1.0))),
      bias(parameter("bias", filled_if(options.affine, num_features, 0.0))),
      running_mean(buffer("running_mean", filled_if(options.track_running_stats, num_features, 0.0))),
      running_var(buffer("running_var", filled_if(options.track_running_stats, num_features, 1.0))),
      num_batches_tracked(buffer("num_batches_tracked", filled_if(options.track_running_stats, {}, 0))),
      spatial_dims_(spatial_dims),
      options_(options) {}

BatchNormFuncOptions BatchNorm::options_for(const Tensor& x) const {
  if (spatial_dims_ == 1 && x.dim() != 2 && x.dim() != 3)
    detail::fail("BatchNorm1d: the input must be [N, C] or [N, C, L], got ", x.shape());
  if (spatial_dims_ == 2 && x.dim() != 4)
    detail::fail("BatchNorm2d: the input must be [N, C, H, W], got ", x.shape());
  return {.training = is_training() || !running_mean.defined(),
          .momentum = options_.momentum,
          .eps = options_.eps,
          .num_batches_tracked = num_batches_tracked};
}

Tensor BatchNorm::operator()(const Tensor& x) const {
  return hooked(x, batch_norm(x, running_mean, running_var, weight, bias, options_for(x)));
}

Tensor BatchNorm::with_relu(const Tensor& x, const Tensor& residual) const {
  if (has_hooks()) return relu(residual.defined() ? (*this)(x) + residual : (*this)(x));
  return batch_norm_relu(x, residual, running_mean, running_var, weight, bias, options_for(x));
}

GroupNorm::GroupNorm(int64_t num_groups, int64_t num_channels, const GroupNormOptions& options)
    : weight(parameter("weight", filled_if(options.affine, num_channels, 1.0))),
      bias(parameter("bias", filled_if(options.affine, num_channels, 0.0))),
      num_groups_(num_groups),
      eps_(options.eps) {
  if (num_groups < 1 || num_channels % num_groups != 0)
    detail::fail("GroupNorm: ", num_channels, " channels cannot be split into ", num_groups, " groups");
}

Tensor GroupNorm::operator()(const Tensor& x) const {
  return hooked(x, group_norm(x, num_groups_, weight, bias, eps_));
}

LayerNorm::LayerNorm(const Shape& normalized_shape, const LayerNormOptions& options)
    : weight(parameter("weight", filled_if(options.elementwise_affine, normalized_shape, 1.0))),
      bias(parameter("bias", filled_if(options.elementwise_affine && options.bias, normalized_shape, 0.0))),
      normalized_shape_(normalized_shape),
      eps_(options.eps) {}

Tensor LayerNorm::operator()(const Tensor& x) const {
  return hooked(x, layer_norm(x, normalized_shape_, weight, bias, eps_));
}

RMSNorm::RMSNorm(const Shape& normalized_shape, const RMSNormOptions& options)
    : weight(parameter("weight", filled_if(options.elementwise_affine, normalized_shape, 1.0))),
      normalized_shape_(normalized_shape),
      eps_(options.eps) {}

Tensor RMSNorm::operator()(const Tensor& x) const {
  return hooked(x, rms_norm(x, normalized_shape_, weight, eps_));
}

}  // namespace lockstep::nn
