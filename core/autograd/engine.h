#pragma once

#include <lockstep/core/autograd.h>
#include <lockstep/core/autograd/loss_scale.h>
#include <lockstep/core/autograd/reducer.h>
#include <lockstep/core/autograd/weight_total.h>

namespace lockstep::detail {

/// `Tensor::backward`, seeded with the loss scale if there is one. The gradients come out true.
/// Without a `reducer`, it takes that of the leaves.
void run_backward(const Tensor& root, const BackwardOptions& options, const std::shared_ptr<LossScale>& scale,
                  Reducer* reducer = nullptr, const ExtraGroup& extra = {});

/// `grad`. If `factor` is defined, the pass is seeded with it, and the results are divided by it in fp32 or
/// wider.
std::vector<Tensor> run_grad(const Tensor& root, const std::vector<Tensor>& inputs,
                             const GradOptions& options, const Tensor& factor);

}  // namespace lockstep::detail
