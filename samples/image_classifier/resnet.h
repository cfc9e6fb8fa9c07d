// timm's ResNets, under its names.
#pragma once

#include <array>

#include "common/layers.h"

namespace resnet {

using lockstep::Tensor;
namespace nn = lockstep::nn;

/// The defaults are ResNet-18's.
struct Architecture {
  std::array<int, 4> depths = {2, 2, 2, 2};
  /// Blocks have three convolutions, and four times the channels at their ends.
  bool bottleneck = false;
  /// The groups of a bottleneck's middle convolution, and the channels of each in the first stage.
  int64_t cardinality = 1;
  int64_t base_width = 64;
  /// If set, the stem is three small convolutions instead of a large one, and these are their channels.
  std::vector<int64_t> deep_stem = {};
  /// A shortcut averages before its convolution, instead of skipping pixels.
  bool avg_down = false;
  /// Of the first stage. Each further one has twice as many.
  int64_t channels = 64;
};

/// Of a name such as "resnet50d" or "resnext101_32x8d". Nothing if it is not one that `ResNet` can be.
std::optional<Architecture> architecture_named(const std::string& name);

/// A convolution, which keeps the image's size apart from its stride, and its batch norm.
struct ConvNorm {
  nn::Conv2d& conv;
  nn::BatchNorm2d& norm;
};

class Block : public nn::Module {
 public:
  Block(const Architecture& architecture, int64_t in, int64_t width, int64_t stride);
  Tensor operator()(const Tensor& x) const;

  const int64_t out_channels;

 private:
  std::vector<ConvNorm> layers_;
  std::optional<ConvNorm> shortcut_;
  bool averages_;
};

class ResNet : public nn::Module {
 public:
  /// With random weights, in channels-last.
  ResNet(const Architecture& architecture, int64_t classes);

  /// From [batch, 3, height, width] to logits.
  Tensor operator()(const Tensor& images) const;
  /// Leaves only the head to train.
  void freeze_backbone();

  nn::Linear* fc = nullptr;

 private:
  std::vector<ConvNorm> stem_;
  std::vector<const Block*> blocks_;
};

}  // namespace resnet
