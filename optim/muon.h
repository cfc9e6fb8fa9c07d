#pragma once

#include <lockstep/optim/optimizer.h>

namespace lockstep::optim {

/// What the rate of a matrix of A by B is multiplied by.
enum class AdjustLr {
  Original,       ///< sqrt(max(1, A / B))
  MatchRmsAdamW,  ///< 0.2 * sqrt(max(A, B)), with which AdamW's rate and decay carry over
};

struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients = {3.4445, -4.775, 2.0315};
  double eps = 1e-7;
  int64_t ns_steps = 5;
  AdjustLr adjust_lr_fn = AdjustLr::Original;
  /// Clips the norm of all this optimizer's gradients within the step. The gradients stay as they are.
  double max_grad_norm = std::numeric_limits<double>::infinity();
  Schedule schedule = {};
  int64_t max_consecutive_skips = 100;
};

/// Steps along the momentum, made nearly orthogonal in bf16. It takes only matrices: give the other
/// parameters, embeddings and the head to `AdamW`, and step both with `optim::step`.
class Muon : public Optimizer {
 public:
  explicit Muon(const std::vector<Tensor>& params, const MuonOptions& options = {});
  explicit Muon(const std::vector<ParamGroup>& groups, const MuonOptions& options = {});

 private:
  void update(const ParamUpdate& step) const override;

  MuonOptions options_;
};

}  // namespace lockstep::optim
