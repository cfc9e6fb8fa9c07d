#include <atomic>

#include <lockstep/core/autograd/loss_scale.h>
#include <lockstep/core/autograd/reducer.h>
#include <lockstep/core/autograd/replay_hooks.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/tensor/for_each.h>
#include <lockstep/core/tensor/modes.h>
#include <lockstep/core/tensor/reduce.h>
#include <lockstep/kernels/calls/settle.h>

namespace lockstep::detail {
namespace {

std::atomic<uint64_t> loss_scales_made = 0;

}  // namespace

LossScale::LossScale(double initial, int64_t interval)
    : own{tensor(initial), zeros(sizeof(kernels::ScaleCounters) / sizeof(int64_t), {.dtype = DType::I64})},
      growth_interval(interval),
      number(++loss_scales_made) {}

void LossScale::move_to(Device device) { own = {own.scale.to(device), own.counters.to(device)}; }

kernels::ScaleUpdate LossScale::update() const {
  return {data<float>(own.scale), data<kernels::ScaleCounters>(own.counters), growth_interval, new_backward};
}

void LossScale::note_step() {
  new_backward = false;
  agreed.reset();
  ++steps;
}

void LossScale::begin_own_change() {
  note_scale(*this);
  needs_agreement = true;
  // A captured step has no other ranks to agree with, so it needs no copy.
  if (!agreed && !latest_reducer.expired() && step_in_capture == nullptr) agreed = own.clone();
}

void LossScale::settle_without_step(const Tensor& gradient, bool applied) {
  const char* op = "zero_grad";
  const auto modes = plain_modes();
  begin_own_change();
  move_to(gradient.device());
  const Tensor norm = reduce(op, kernels::Reduce::Op::SumOfSquares, gradient, Axes(op, gradient.shape(), {}),
                             false, DType::F64, 1, /*root=*/true);
  // Only the first of a backward's gradients counts it as clean.
  for_each(op, gradient.device(), 1,
           kernels::SettleScale{update(), data<double>(norm), applied && new_backward});
  new_backward = false;
}

void LossScale::halve_unless(const Tensor& finite) {
  begin_own_change();
  const Tensor& scale = own.scale;
  scale.copy_(where(finite, scale, maximum(scale / 2, kernels::ScaleUpdate::kSmallest)));
}

}  // namespace lockstep::detail
