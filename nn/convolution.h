#pragma once

#include <lockstep/core/convolution.h>
#include <lockstep/nn/module.h>

namespace lockstep::nn {

struct Conv1dOptions {
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  int64_t groups = 1;
  bool bias = true;
};

class Conv1d : public detail::HookedLayer {
 public:
  Conv1d(int64_t in_channels, int64_t out_channels, int64_t kernel_size, const Conv1dOptions& options = {});
  Tensor operator()(const Tensor& x) const;

  Tensor& weight;  ///< [out_channels, in_channels / groups, length]
  Tensor& bias;

 private:
  Conv1dFuncOptions options_;
};

struct Conv2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d dilation = 1;
  int64_t groups = 1;
  bool bias = true;
};

class Conv2d : public detail::HookedLayer {
 public:
  Conv2d(int64_t in_channels, int64_t out_channels, Size2d kernel_size, const Conv2dOptions& options = {});
  Tensor operator()(const Tensor& x) const;

  Tensor& weight;  ///< [out_channels, in_channels / groups, height, width]
  Tensor& bias;

 private:
  Conv2dFuncOptions options_;
};

struct ConvTranspose2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d output_padding = 0;
  int64_t groups = 1;
  bool bias = true;
  Size2d dilation = 1;
};

class ConvTranspose2d : public detail::HookedLayer {
 public:
  ConvTranspose2d(int64_t in_channels, int64_t out_channels, Size2d kernel_size,
                  const ConvTranspose2dOptions& options = {});
  Tensor operator()(const Tensor& x) const;

  Tensor& weight;  ///< [in_channels, out_channels / groups, height, width]
  Tensor& bias;

 private:
  ConvTranspose2dFuncOptions options_;
};

}  // namespace lockstep::nn
