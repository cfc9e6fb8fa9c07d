// Small parts that the pretrained models have in common.
#pragma once

#include <lockstep/hub.h>

namespace samples {

/// A node that only gives its children a common prefix, as a folder's names need.
struct Group : lockstep::nn::Module {
  using Module::child;
};

enum class Activation { Relu, Gelu, GeluTanh, Silu };

/// By its name in `transformers`.
inline Activation read_activation(const lockstep::hub::Config& file, const std::string& key,
                                  const std::string& otherwise) {
  using enum Activation;
  const std::map<std::string, Activation> known = {{"relu", Relu},
                                                   {"gelu", Gelu},
                                                   {"gelu_new", GeluTanh},
                                                   {"gelu_fast", GeluTanh},
                                                   {"gelu_pytorch_tanh", GeluTanh},
                                                   {"silu", Silu},
                                                   {"swish", Silu}};
  const auto found = known.find(file.get(key, otherwise));
  if (found == known.end()) file.refuse(key, "relu, gelu, gelu_new or silu");
  return found->second;
}

inline lockstep::Tensor activate(Activation activation, const lockstep::Tensor& x) {
  using lockstep::GeluApproximation;
  if (activation == Activation::Relu) return relu(x);
  if (activation == Activation::Silu) return silu(x);
  return gelu(
      x, {.approximate = activation == Activation::Gelu ? GeluApproximation::None : GeluApproximation::Tanh});
}

}  // namespace samples
