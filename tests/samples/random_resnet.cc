// Usage: random_resnet FOLDER
// Writes the smallest of timm's ResNets with random weights, which is too large to keep among the tests.

#include "image_classifier/resnet.h"

int main(int argc, char** argv) {
  using namespace lockstep;
  if (argc != 2) return 1;
  manual_seed(0);
  const resnet::ResNet model(*resnet::architecture_named("resnet10t"), 3);
  // Its batch norms have no statistics yet, so only this keeps the signal's size from layer to layer.
  for (const Tensor& weight : model.parameters()) {
    if (weight.dim() == 4) nn::init::kaiming_normal_(weight);
  }
  hub::Config config;
  config.set("architecture", "resnet10t");
  config.set("num_classes", int64_t{3});
  config.set("pretrained_cfg/input_size", std::vector<int64_t>{3, 32, 32});
  hub::save_pretrained(model, config, argv[1]);
}
