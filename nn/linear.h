#pragma once

#include <lockstep/nn/module.h>

namespace lockstep::nn {

struct LinearOptions {
  bool bias = true;
};

class Linear : public detail::HookedLayer {
 public:
  Linear(int64_t in_features, int64_t out_features, const LinearOptions& options = {});
  Tensor operator()(const Tensor& x) const;

  Tensor& weight;  ///< [out_features, in_features]
  Tensor& bias;
};

}  // namespace lockstep::nn
