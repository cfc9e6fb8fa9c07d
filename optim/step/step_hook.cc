#include <algorithm>

#include <lockstep/core/autograd/replay_hooks.h>
#include <lockstep/optim/step/step_hook.h>

namespace lockstep::detail {

using kernels::Hyperparameters;

StepHook* StepHook::of(OptimizerImpl& optimizer) {
  if (step_in_capture == nullptr) return nullptr;
  return &step_in_capture->hook<StepHook>(optimizer.hook_owner_, optimizer, step_in_capture->capture());
}

StepHook::StepHook(OptimizerImpl& optimizer, kernels::Capture& capture)
    : optimizer_(optimizer),
      device_(capture.device()),
      sent_(optimizer.groups_),
      table_(static_cast<Hyperparameters*>(capture.constant(sent_.data(), std::span(sent_).size_bytes()))) {
  for (const Tensor* tensor : state()) state_before_.push_back(*tensor);
}

std::vector<Tensor*> StepHook::state() const {
  std::vector<Tensor*> tensors{&optimizer_.steps_, &optimizer_.status_};
  for (OptimizedParameter& parameter : optimizer_.parameters_) {
    for (ParameterState& entry : parameter.state) tensors.push_back(&entry.value);
  }
  return tensors;
}

void StepHook::begin_step() {
  for (Leaf* leaf : optimizer_.leaves_) {
    if (leaf->has_grad() && leaf->device != device_) {
      fail("step: ", leaf->describe("a parameter"), " is on ", leaf->device,
           ", but the CudaGraph that is being captured is for ", device_);
    }
    note_leaf(*leaf, LeafUse::Gradient);
  }
  if (!transaction_.empty()) earlier_statuses_.push_back(optimizer_.status_.clone());
}

void StepHook::end_step(std::span<OptimizerImpl* const> transaction) {
  transaction_.assign(transaction.begin(), transaction.end());
}

void StepHook::finish() {
  made_state_ = !std::ranges::equal(
      state(), state_before_, [](const Tensor* now, const Tensor& before) { return now->is_same(before); });
}

void StepHook::undo() {
  auto before = state_before_.begin();
  for (Tensor* tensor : state()) *tensor = *before++;
}

// A graph that holds the zeroing of new moments would zero them again in each replay.
std::string StepHook::change() const { return made_state_ ? "an optimizer's state was set up" : ""; }

void StepHook::before_replay() {
  if (sent_ == optimizer_.groups_) return;
  kernels::runtime(device_).write(table_, optimizer_.groups_.data(), std::span(sent_).size_bytes());
  sent_ = optimizer_.groups_;
}

void StepHook::after_launch() {
  state_before_.clear();
  if (transaction_.empty()) return;
  for (const Tensor& status : earlier_statuses_) optimizer_.start_status_read(status);
  optimizer_.start_status_read(optimizer_.status_);
}

// The lag grows by the graph's further steps, so that the host never waits for the launch that it has just
// made.
void StepHook::poll() {
  OptimizerImpl::check_statuses(transaction_, OptimizerImpl::kStatusLag + earlier_statuses_.size());
}

}  // namespace lockstep::detail
