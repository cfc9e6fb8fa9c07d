#pragma once

#include <lockstep/core/tensor.h>

namespace lockstep {

enum class GeluApproximation { None, Tanh };

struct GeluOptions {
  GeluApproximation approximate = GeluApproximation::None;
};

Tensor relu(const Tensor& x);
Tensor leaky_relu(const Tensor& x, double negative_slope = 0.01);
/// x * Phi(x), or the approximation by tanh that GPT-2 and T5 v1.1 were trained with.
Tensor gelu(const Tensor& x, const GeluOptions& options = {});
Tensor silu(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor tanh(const Tensor& x);
/// log(1 + exp(x)), without overflow.
Tensor softplus(const Tensor& x);

/// `gelu(linear(x, weight, bias), options)`, whose backward sums the bias's gradient in the same pass.
Tensor linear_gelu(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                   const GeluOptions& options = {});

}  // namespace lockstep
