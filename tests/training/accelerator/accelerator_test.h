#pragma once

#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {

using training::Accelerator;
using training::AcceleratorOptions;

/// Fills in the device under test, and a group of this process alone.
inline AcceleratorOptions here(AcceleratorOptions options = {}) {
  if (!options.device) options.device = device();
  if (!options.group) options.group = dist::ProcessGroup();
  return options;
}

struct Weights : nn::Module {
  explicit Weights(const Values& start = {0}) : w(parameter("w", tensor(start, {.dtype = F32}))) {}
  /// A loss with this gradient.
  Tensor operator()(const Values& gradient) const {
    return (w * tensor(gradient, {.dtype = F32, .device = w.device()})).sum();
  }

  Tensor& w;
};

/// One weight under SGD with lr 1, so that it is minus the sum of the gradients that were applied.
struct Descent {
  explicit Descent(const AcceleratorOptions& options = {}) : accelerator(here(options)) {
    accelerator.prepare("model", model);
    accelerator.prepare("optimizer", optimizer);
  }
  void step(double gradient) {
    accelerator.backward(model({gradient}), {.sync = true});
    accelerator.step(optimizer);
  }
  double w() const { return model.w.item(); }

  Accelerator accelerator;
  Weights model;
  optim::SGD optimizer{model.parameters(), {.lr = 1}};
};

/// Sample i is the number i.
inline data::DataLoader numbers(int64_t count, const data::DataLoaderOptions& options = {}) {
  return data::DataLoader(data::TensorDataset({counting({count}).to(Device::cpu())}), options);
}

/// Keeps each call as a line such as "3 loss=0.5".
struct Notebook : training::Tracker {
  void log(int64_t step, const std::map<std::string, double>& values) override {
    for (const auto& [name, value] : values) note(step, name, value);
  }
  void log_image(int64_t step, const std::string& name, const Tensor& image) override {
    EXPECT_TRUE(image.device().is_cpu());
    note(step, name, image.sum().item());
  }
  void log_text(int64_t step, const std::string& name, const std::string& text) override {
    note(step, name, text);
  }
  void log_config(const training::Config& config) override { note(0, "config", config.size()); }
  StateDict state_dict() override { return {{"lines", tensor(std::ssize(lines))}}; }
  void load_state_dict(const StateDict& state) override { lines.resize(state.at("lines").item<size_t>()); }

  void note(int64_t step, const std::string& name, const auto& value) {
    lines.push_back((testing::Message() << step << ' ' << name << '=' << value).GetString());
  }

  std::vector<std::string> lines;
};

}  // namespace lockstep::test
