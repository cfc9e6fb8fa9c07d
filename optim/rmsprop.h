#pragma once

#include <lockstep/optim/optimizer.h>

namespace lockstep::optim {

struct RMSpropOptions {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  /// Clips the norm of all this optimizer's gradients within the step. The gradients stay as they are.
  double max_grad_norm = std::numeric_limits<double>::infinity();
  Schedule schedule = {};
  int64_t max_consecutive_skips = 100;
};

class RMSprop : public Optimizer {
 public:
  explicit RMSprop(const std::vector<Tensor>& params, const RMSpropOptions& options = {});
  explicit RMSprop(const std::vector<ParamGroup>& groups, const RMSpropOptions& options = {});

 private:
  void update(const ParamUpdate& step) const override;

  RMSpropOptions options_;
};

}  // namespace lockstep::optim
