#include <algorithm>
#include <cmath>

#include <lockstep/core/elementwise.h>
#include <lockstep/core/matmul.h>
#include <lockstep/core/ops/matmul.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/optim/muon.h>

namespace lockstep::optim {
namespace {

std::vector<ParamGroup> checked_for_muon(const std::vector<ParamGroup>& groups, const MuonOptions& o) {
  if (o.ns_steps < 0 || o.ns_steps >= 100)
    detail::fail("Muon: ns_steps must be from 0 to 99, got ", o.ns_steps);
  for (const ParamGroup& group : groups) {
    if (group.betas) detail::fail("Muon: a group sets betas, which are Adam's; set momentum");
    for (const Tensor& parameter : group.params) {
      if (!parameter.defined() || parameter.dim() == 2) continue;
      detail::fail("Muon: ", parameter.name().empty() ? "a parameter" : parameter.name(), " has shape ",
                   parameter.shape(), "; it takes only matrices, so give the others to AdamW");
    }
  }
  return groups;
}

/// beta * c + alpha * a * b in bf16, rounded once.
Tensor scaled_sum_with_product(double beta, const Tensor& c, double alpha, const Tensor& a, const Tensor& b) {
  const Tensor product = detail::allocate("Muon", c.shape(), DType::F32, c.device());
  detail::multiply_into("Muon", product, {a}, {b});
  return detail::map<detail::formula::MulAdd>("Muon", {c, beta, product.mul_(alpha)}, DType::F32)
      .to(DType::BF16);
}

/// A Newton-Schulz iteration, which moves the singular values close to 1 and keeps the singular vectors.
Tensor orthogonalized(const Tensor& matrix, const MuonOptions& o, double eps) {
  const bool is_tall = matrix.size(0) > matrix.size(1);  // the Gram matrix is that of the shorter side
  Tensor x = (is_tall ? matrix.transpose(0, 1) : matrix).to(DType::BF16);
  x = x / clamp(x.norm(), eps, {});
  const auto [a, b, c] = o.ns_coefficients;
  for (int64_t i = 0; i < o.ns_steps; ++i) {
    const Tensor gram = matmul(x, x.transpose(0, 1));
    x = scaled_sum_with_product(a, x, 1, scaled_sum_with_product(b, gram, c, gram, gram), x);
  }
  return is_tall ? x.transpose(0, 1) : x;
}

}  // namespace

Muon::Muon(const std::vector<Tensor>& params, const MuonOptions& options)
    : Muon(std::vector{ParamGroup{.params = params}}, options) {}

Muon::Muon(const std::vector<ParamGroup>& groups, const MuonOptions& o)
    : Optimizer("Muon", {"momentum_buffer"}, checked_for_muon(groups, o),
                {.lr = o.lr,
                 .eps = o.eps,
                 .momentum = o.momentum,
                 .weight_decay = o.weight_decay,
                 .max_grad_norm = o.max_grad_norm,
                 .schedule = o.schedule,
                 .max_consecutive_skips = o.max_consecutive_skips,
                 .constants = {o.nesterov ? 1.0 : 0.0, o.ns_coefficients[0], o.ns_coefficients[1],
                               o.ns_coefficients[2], static_cast<double>(o.ns_steps),
                               static_cast<double>(o.adjust_lr_fn)}}),
      options_(o) {}

void Muon::update(const ParamUpdate& step) const {
  const Tensor& average = step.state.at("momentum_buffer");
  average.copy_(lerp(average, step.grad, 1 - step.momentum));
  const Tensor direction = orthogonalized(
      options_.nesterov ? lerp(step.grad, average, step.momentum) : average, options_, step.eps);
  const auto rows = static_cast<double>(step.param.size(0));
  const auto columns = static_cast<double>(step.param.size(1));
  const double ratio = options_.adjust_lr_fn == AdjustLr::Original ? std::sqrt(std::max(1.0, rows / columns))
                                                                   : 0.2 * std::sqrt(std::max(rows, columns));
  step.param.mul_(1 - step.lr * step.weight_decay)
      .sub_(direction.to(step.param.dtype()).mul_(step.lr * ratio));
}

}  // namespace lockstep::optim
