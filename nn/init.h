#pragma once

// Initialisers write in place, in any grad mode, and return the tensor.

#include <lockstep/core/tensor.h>

namespace lockstep::nn {

/// For a model whose weights are about to be loaded. Until the end of the scope, this thread's layers and the
/// random initialisers below draw nothing. They write NaN, so that a weight which is never loaded shows at
/// once.
class [[nodiscard]] SkipInit {
 public:
  [[nodiscard]] SkipInit();
  SkipInit(const SkipInit&) = delete;
  SkipInit& operator=(const SkipInit&) = delete;
  ~SkipInit();

 private:
  bool previous_;
};

}  // namespace lockstep::nn

namespace lockstep::nn::init {

Tensor constant_(const Tensor& tensor, double value);
inline Tensor zeros_(const Tensor& tensor) { return constant_(tensor, 0); }
inline Tensor ones_(const Tensor& tensor) { return constant_(tensor, 1); }
Tensor uniform_(const Tensor& tensor, double low = 0, double high = 1);
Tensor normal_(const Tensor& tensor, double mean = 0, double std = 1);
Tensor xavier_uniform_(const Tensor& weight, double gain = 1);
Tensor xavier_normal_(const Tensor& weight, double gain = 1);
/// By fan-in, for a leaky ReLU with this slope.
Tensor kaiming_uniform_(const Tensor& weight, double negative_slope = 0);
Tensor kaiming_normal_(const Tensor& weight, double negative_slope = 0);

}  // namespace lockstep::nn::init
