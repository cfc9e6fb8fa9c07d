#pragma once

// ResNet-18 and ResNet-50, as a user would write them. pytorch_resnet.py is their twin.

#include <array>

#include <lockstep/lockstep.h>

namespace bench::resnet {

using namespace lockstep;

constexpr int64_t kClasses = 1000;

/// A convolution that keeps the image's size, apart from its stride, and its batch norm.
inline nn::Sequential conv_norm(int64_t in, int64_t out, int64_t size, int64_t stride = 1) {
  return nn::Sequential(nn::Conv2d(in, out, size, {.stride = stride, .padding = size / 2, .bias = false}),
                        nn::BatchNorm2d(out));
}

struct Block : nn::Module {
  /// A bottleneck has three convolutions, and four times `width` channels at its ends.
  Block(int64_t in, int64_t width, int64_t stride, bool bottleneck)
      : out_channels(bottleneck ? 4 * width : width) {
    if (bottleneck) {
      body.append(conv_norm(in, width, 1));
      body.append(nn::ReLU());
    }
    body.append(conv_norm(bottleneck ? width : in, width, 3, stride));
    body.append(nn::ReLU());
    body.append(conv_norm(width, out_channels, bottleneck ? 1 : 3));
    if (stride != 1 || in != out_channels) shortcut.append(conv_norm(in, out_channels, 1, stride));
  }

  Tensor operator()(const Tensor& x) { return relu(body(x) + shortcut(x)); }

  int64_t out_channels;
  nn::Sequential& body = child("body", nn::Sequential());
  nn::Sequential& shortcut = child("shortcut", nn::Sequential());
};

struct Model : nn::Module {
  Model(const std::array<int, 4>& depths, bool bottleneck)
      : head(child("head", nn::Linear(bottleneck ? 2048 : 512, kClasses))) {
    int64_t channels = 64;
    for (int stage = 0; stage < 4; ++stage) {
      for (int i = 0; i < depths[stage]; ++i)
        channels =
            blocks.append(Block(channels, 64 << stage, stage > 0 && i == 0 ? 2 : 1, bottleneck)).out_channels;
    }
  }

  Tensor operator()(const Tensor& images) {
    return head(blocks(max_pool2d(relu(stem(images)), 3, {.stride = 2, .padding = 1})).mean({2, 3}));
  }

  nn::Sequential& stem = child("stem", conv_norm(3, 64, 7, 2));
  nn::Sequential& blocks = child("blocks", nn::Sequential());
  nn::Linear& head;
};

inline Model resnet18() { return {{2, 2, 2, 2}, false}; }
inline Model resnet50() { return {{3, 4, 6, 3}, true}; }

}  // namespace bench::resnet
