#pragma once

// ResNet-18 and ResNet-50, as a user would write them. pytorch_resnet.py is their twin.

#include <array>

#include <lockstep/lockstep.h>

namespace bench::resnet {

using namespace lockstep;

constexpr int64_t kClasses = 1000;

/// A convolution that keeps the image's size, apart from its stride, and its batch norm.
struct ConvNorm : nn::Module {
  ConvNorm(int64_t in, int64_t out, int64_t size, int64_t stride = 1)
      : conv(
            child("conv", nn::Conv2d(in, out, size, {.stride = stride, .padding = size / 2, .bias = false}))),
        norm(child("norm", nn::BatchNorm2d(out))) {}

  Tensor operator()(const Tensor& x) { return norm(conv(x)); }

  Tensor with_relu(bool fused, const Tensor& x, const Tensor& residual = {}) {
    if (fused) return norm.with_relu(conv(x), residual);
    return relu(residual.defined() ? (*this)(x) + residual : (*this)(x));
  }

  nn::Conv2d& conv;
  nn::BatchNorm2d& norm;
};

struct Block : nn::Module {
  /// A bottleneck has three convolutions, and four times `width` channels at its ends.
  Block(int64_t in, int64_t width, int64_t stride, bool bottleneck)
      : out_channels(bottleneck ? 4 * width : width),
        last(child("last", ConvNorm(width, out_channels, bottleneck ? 1 : 3))) {
    if (bottleneck) body.append(ConvNorm(in, width, 1));
    body.append(ConvNorm(bottleneck ? width : in, width, 3, stride));
    if (stride != 1 || in != out_channels) shortcut.append(ConvNorm(in, out_channels, 1, stride));
  }

  Tensor operator()(const Tensor& x, bool fused) {
    Tensor y = x;
    for (ConvNorm& layer : body) y = layer.with_relu(fused, y);
    return last.with_relu(fused, y, shortcut(x));
  }

  int64_t out_channels;
  nn::ModuleList<ConvNorm>& body = child("body", nn::ModuleList<ConvNorm>());
  ConvNorm& last;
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

  Tensor operator()(const Tensor& images, bool fused = false) {
    Tensor x = max_pool2d(stem.with_relu(fused, images), 3, {.stride = 2, .padding = 1});
    for (Block& block : blocks) x = block(x, fused);
    return head(x.mean({2, 3}));
  }

  ConvNorm& stem = child("stem", ConvNorm(3, 64, 7, 2));
  nn::ModuleList<Block>& blocks = child("blocks", nn::ModuleList<Block>());
  nn::Linear& head;
};

inline Model resnet18() { return {{2, 2, 2, 2}, false}; }
inline Model resnet50() { return {{3, 4, 6, 3}, true}; }

}  // namespace bench::resnet
