#pragma once

#include <lockstep/core/size2d.h>
#include <lockstep/core/tensor.h>

namespace lockstep {

struct Conv2dFuncOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d dilation = 1;
  int64_t groups = 1;
};

/// x is [N, C, H, W] or [C, H, W], weight [out, C / groups, R, S] and bias [out].
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const Conv2dFuncOptions& options = {});

struct ConvTranspose2dFuncOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d output_padding = 0;
  int64_t groups = 1;
  Size2d dilation = 1;
};

/// x is [N, C, H, W] or [C, H, W], weight [C, out / groups, R, S] and bias [out].
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvTranspose2dFuncOptions& options = {});

struct Conv1dFuncOptions {
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  int64_t groups = 1;
};

/// x is [N, C, L] or [C, L], weight [out, C / groups, K] and bias [out].
Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const Conv1dFuncOptions& options = {});

struct ConvTranspose1dFuncOptions {
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t output_padding = 0;
  int64_t groups = 1;
  int64_t dilation = 1;
};

/// x is [N, C, L] or [C, L], weight [C, out / groups, K] and bias [out].
Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvTranspose1dFuncOptions& options = {});

}  // namespace lockstep
