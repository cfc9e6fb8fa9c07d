#pragma once

#include <lockstep/core/autograd/reducer.h>

namespace lockstep::detail {

/// `optim::clip_grad_norm_`. Without a `reducer`, it takes that of the parameters.
Tensor clip_gradients(const std::vector<Tensor>& params, double max_norm, Reducer* reducer);

}  // namespace lockstep::detail
