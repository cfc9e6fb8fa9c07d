#pragma once

#include <lockstep/nn/module.h>

namespace lockstep::nn {

/// Applies its layers in turn. They are named "0", "1" and so on. A lone `Sequential` as the argument is
/// moved, not nested; `append` nests it.
class Sequential : public detail::HookedLayer {
 public:
  template <std::derived_from<Module>... Layers>
  explicit Sequential(Layers... layers) {
    (append(std::move(layers)), ...);
  }

  template <std::derived_from<Module> Layer>
  Layer& append(Layer layer) {
    Layer& stored = child(std::to_string(layers_.size()), std::move(layer));
    layers_.emplace_back(std::ref(stored));
    return stored;
  }

  Tensor operator()(Tensor x) {
    const Tensor input = has_hooks() ? x : Tensor();  // without hooks it can be freed early
    for (const auto& layer : layers_) x = layer(x);
    return hooked(input, x);
  }

 private:
  std::vector<std::function<Tensor(const Tensor&)>> layers_;
};

}  // namespace lockstep::nn
