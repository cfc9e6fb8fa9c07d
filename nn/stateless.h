#pragma once

// Layers without parameters, for use in a `Sequential`.

#include <lockstep/core/activations.h>
#include <lockstep/core/pooling.h>
#include <lockstep/core/random.h>
#include <lockstep/core/resizing.h>
#include <lockstep/nn/module.h>

namespace lockstep::nn {

struct Identity : detail::HookedLayer {
  Tensor operator()(const Tensor& x) const { return hooked(x, x); }
};

struct ReLU : detail::HookedLayer {
  Tensor operator()(const Tensor& x) const { return hooked(x, relu(x)); }
};

class LeakyReLU : public detail::HookedLayer {
 public:
  explicit LeakyReLU(double negative_slope = 0.01) : negative_slope_(negative_slope) {}
  Tensor operator()(const Tensor& x) const { return hooked(x, leaky_relu(x, negative_slope_)); }

 private:
  double negative_slope_;
};

class GELU : public detail::HookedLayer {
 public:
  explicit GELU(const GeluOptions& options = {}) : options_(options) {}
  Tensor operator()(const Tensor& x) const { return hooked(x, gelu(x, options_)); }

 private:
  GeluOptions options_;
};

struct SiLU : detail::HookedLayer {
  Tensor operator()(const Tensor& x) const { return hooked(x, silu(x)); }
};

struct Sigmoid : detail::HookedLayer {
  Tensor operator()(const Tensor& x) const { return hooked(x, sigmoid(x)); }
};

struct Tanh : detail::HookedLayer {
  Tensor operator()(const Tensor& x) const { return hooked(x, tanh(x)); }
};

/// Does nothing in eval mode or while frozen.
class Dropout : public detail::HookedLayer {
 public:
  explicit Dropout(double p = 0.5);
  Tensor operator()(const Tensor& x) const { return hooked(x, dropout(x, p_, is_training())); }

 private:
  double p_;
};

class Flatten : public detail::HookedLayer {
 public:
  explicit Flatten(int start_dim = 1, int end_dim = -1) : start_dim_(start_dim), end_dim_(end_dim) {}
  Tensor operator()(const Tensor& x) const { return hooked(x, x.flatten(start_dim_, end_dim_)); }

 private:
  int start_dim_;
  int end_dim_;
};

class MaxPool2d : public detail::HookedLayer {
 public:
  explicit MaxPool2d(Size2d kernel_size, const MaxPool2dOptions& options = {})
      : kernel_size_(kernel_size), options_(options) {}
  Tensor operator()(const Tensor& x) const { return hooked(x, max_pool2d(x, kernel_size_, options_)); }

 private:
  Size2d kernel_size_;
  MaxPool2dOptions options_;
};

class AvgPool2d : public detail::HookedLayer {
 public:
  explicit AvgPool2d(Size2d kernel_size, const AvgPool2dOptions& options = {})
      : kernel_size_(kernel_size), options_(options) {}
  Tensor operator()(const Tensor& x) const { return hooked(x, avg_pool2d(x, kernel_size_, options_)); }

 private:
  Size2d kernel_size_;
  AvgPool2dOptions options_;
};

class Upsample : public detail::HookedLayer {
 public:
  explicit Upsample(const InterpolateOptions& options) : options_(options) {}
  Tensor operator()(const Tensor& x) const { return hooked(x, interpolate(x, options_)); }

 private:
  InterpolateOptions options_;
};

}  // namespace lockstep::nn
