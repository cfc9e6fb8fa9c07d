// Trains the same model with the new op and with the library's ops, and fails unless the weights agree.

#include <iostream>

#include <lockstep/lockstep.h>

#include "squared_relu.h"

using namespace lockstep;

namespace {

struct Net : nn::Module {
  nn::Linear& hidden = child("hidden", nn::Linear(4, 16));
  nn::Linear& out = child("out", nn::Linear(16, 1));
};

Tensor trained_weight(const dist::ProcessGroup& group, Tensor (*activation)(const Tensor&)) {
  training::Accelerator accelerator({.precision = DType::BF16, .seed = 0, .group = group});
  Net net;
  optim::SGD optimizer(net.parameters(), {.lr = 0.05});
  accelerator.prepare("net", net);
  accelerator.prepare("optimizer", optimizer);
  const auto step = [&](const std::vector<Tensor>& inputs) {
    const auto autocast = accelerator.autocast();
    const Tensor hidden = checkpoint([&](const Tensor& x) { return activation(net.hidden(x)); }, inputs[0]);
    accelerator.backward(mse_loss(net.out(hidden), inputs[0].norm(2, 1, true)));
    accelerator.step(optimizer);
    accelerator.zero_grad();
    return std::vector<Tensor>();
  };
  CudaGraph graph(accelerator.device(), step);
  for (int i = 0; i < 20; ++i) {
    const std::vector batch{randn({32, 4}, {.device = accelerator.device()})};
    group.world_size() == 1 ? graph(batch) : step(batch);  // a step on several ranks cannot be captured
  }
  return net.hidden.weight.detach();
}

}  // namespace

int main() try {
  const training::Accelerator job;
  const Tensor own = trained_weight(job.group(), squared_relu);
  const Tensor plain =
      trained_weight(job.group(), [](const Tensor& x) { return square(relu(x.to(DType::F32))); });
  const double difference = abs(own - plain).amax().item();
  std::cout << "the weights differ by " << difference << '\n';
  return difference < 1e-6 ? 0 : 1;
} catch (const Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
