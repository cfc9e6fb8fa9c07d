#pragma once

#include <lockstep/lockstep.h>

/// max(x, 0)^2, in f32.
lockstep::Tensor squared_relu(const lockstep::Tensor& x);

/// In squared_relu.cu. Returns null, or CUDA's error.
const char* launch_squared_relu(const float* x, float* y, int64_t count, CUstream_st* stream);
