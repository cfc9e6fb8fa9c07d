#include <lockstep/core/matmul.h>
#include <lockstep/nn/init/init.h>
#include <lockstep/nn/linear.h>

namespace lockstep::nn {

Linear::Linear(int64_t in_features, int64_t out_features, const LinearOptions& options)
    : weight(parameter("weight", detail::default_weight("Linear", {out_features, in_features}))),
      bias(parameter("bias", options.bias ? detail::default_bias(weight, out_features) : Tensor())) {}

Tensor Linear::operator()(const Tensor& x) const { return hooked(x, linear(x, weight, bias)); }

}  // namespace lockstep::nn
