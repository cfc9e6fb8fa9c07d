// The update as one transaction. The host only describes it; every decision is taken on the device.

#include <algorithm>

#include <lockstep/core/autograd/replay_hooks.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/math/walk.h>
#include <lockstep/kernels/runtime/dispatch.h>
#include <lockstep/optim/step/optimizer_impl.h>
#include <lockstep/optim/step/step_hook.h>

namespace lockstep::detail {
namespace {

constexpr int64_t kMomentAlignment = 64;  // elements

/// How many ranks have met an index out of range that has not been raised yet.
Tensor count_faulted_ranks(Device device, Reducer& reducer) {
  const Tensor count =
      borrow(&kernels::runtime(device).fault()->pending, {}, DType::I32, device).to(DType::F64);
  reducer.share(count);
  return count;
}

}  // namespace

/// Everything that has to be equal across ranks, the likeliest difference first.
std::string OptimizerImpl::describe_settings() const {
  std::string text = concat(settings_.name, " with lr");
  for (const kernels::Hyperparameters& group : groups_) text += " " + exactly(group.lr);
  if (restored_at_ != 0) text += concat(", loaded at step ", restored_at_);
  std::string rest;
  const auto add = [&](const auto& value) {
    rest.append(reinterpret_cast<const char*>(&value), sizeof value);
  };
  for (kernels::Hyperparameters group : groups_) {
    group.lr = 0;
    add(group);
  }
  for (const Parameter& parameter : parameters_) add(parameter.group);
  add(settings_.max_grad_norm);
  add(settings_.schedule);
  return concat(text, " (other options: #", std::hash<std::string>()(rest) % 1000000007, ")");
}

bool OptimizerImpl::reduce(std::span<OptimizerImpl* const> optimizers, Reducer& reducer) {
  std::string action;
  std::vector<Leaf*> leaves;
  for (const OptimizerImpl* optimizer : optimizers) {
    action += (action.empty() ? "step of " : " and ") + optimizer->describe_settings();
    leaves.insert(leaves.end(), optimizer->leaves_.begin(), optimizer->leaves_.end());
  }
  return reducer.reduce({.action = action, .leaves = leaves, .is_step = true});
}

void OptimizerImpl::check_gradients(std::optional<Device>& device) const {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (!parameters_[i].takes_part()) continue;
    const Leaf& leaf = *parameters_[i].leaf;
    if (leaf.dtype != kernels::compute_dtype(leaf.dtype)) {
      fail("step: ", describe(i), " is ", leaf.dtype,
           ", which would round small updates away; keep parameters in f32 and use amp::Autocast");
    }
    if (device && *device != leaf.device)
      fail("step: ", describe(i), " is on ", leaf.device, " and others are on ", *device,
           "; one step covers one device");
    device = leaf.device;
  }
}

/// New moments share one zeroed allocation per dtype, so that even a first step has no launch per tensor.
void OptimizerImpl::prepare_moments(Device device) {
  std::vector<std::pair<Tensor*, Shape>> missing[2];  // f32, f64
  for (Parameter& parameter : parameters_) {
    for (int k = 0; parameter.takes_part() && k < kMoments; ++k) {
      if (!has_moment(parameter, k)) continue;
      Tensor& moment = parameter.moments[k];
      if (!moment.defined()) {
        missing[parameter.leaf->dtype == DType::F64 ? 1 : 0].emplace_back(&moment,
                                                                          moment_shape(parameter, k));
      } else if (moment.impl().device != device || moment.impl().dtype != parameter.leaf->dtype) {
        moment = moment.to(device).to(parameter.leaf->dtype);
      }
    }
  }
  for (const DType dtype : {DType::F32, DType::F64}) {
    const auto& list = missing[dtype == DType::F64 ? 1 : 0];
    if (list.empty()) continue;
    std::vector<int64_t> offsets{0};
    for (const auto& [moment, shape] : list)
      offsets.push_back(offsets.back() + kernels::round_up(shape.numel(), kMomentAlignment));
    const Tensor flat = allocate("step", offsets.back(), dtype, device);
    kernels::runtime(device).zero(data(flat), byte_size(flat));
    for (size_t i = 0; i < list.size(); ++i) {
      const Shape& shape = list[i].second;
      *list[i].first = make_view(flat, shape, kernels::contiguous_strides(shape), offsets[i]);
    }
  }
}

void OptimizerImpl::add_slot(size_t index, std::vector<LossScale*>& scales) {
  Parameter& parameter = parameters_[index];
  const Leaf& leaf = *parameter.leaf;
  kernels::Slot& slot = slots_.add(leaf);
  slot.weight = data(parameter.tensor);
  slot.first_moment = data(parameter.moments[kFirst]);
  slot.second_moment = data(parameter.moments[kSecond]);
  if (is_adafactor()) factored_slots_.add(leaf.shape, parameter.moments[kRows]);
  slot.parameter = static_cast<int32_t>(index);
  slot.group = parameter.group;
  note_copy(parameter.tensor);
  // A skipped step writes nothing, so a stale copy cannot be trusted after this step either.
  parameter.copy_was_current = leaf.copy.defined() && leaf.copy_version == version(parameter.tensor);
  if (parameter.copy_was_current) {
    slot.copy = data(leaf.copy);
    slot.copy_dtype = leaf.copy.impl().dtype;
  }
  for (const auto& scale : leaf.scales) {
    if (std::ranges::find(scales, scale.get()) == scales.end()) scales.push_back(scale.get());
  }
}

kernels::Participant OptimizerImpl::prepare(Device device, std::vector<LossScale*>& scales,
                                            Reducer* sharing) {
  StepHook* recorded = StepHook::of(*this);
  if (recorded != nullptr) recorded->begin_step();
  steps_ = steps_.to(device);
  status_ = status_.to(device);
  prepare_moments(device);
  slots_.clear();
  factored_slots_.clear();
  std::vector<size_t> local;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (!parameters_[i].takes_part()) continue;
    leaves_[i]->local ? local.push_back(i) : add_slot(i, scales);
  }
  for (const size_t i : local) add_slot(i, scales);
  coefficients_.reserve(device, parameters_.size() * sizeof(kernels::Coefficients<double>));
  const auto* groups = recorded != nullptr ? recorded->groups() : group_table_.assign(device, groups_);
  const kernels::Participant participant{.table = slots_.upload(device, sharing),
                                         .groups = groups,
                                         .steps = data<int64_t>(steps_),
                                         .coefficients = coefficients_.data<kernels::Coefficients<double>>(),
                                         .status = data<kernels::StepStatus>(status_),
                                         .schedule = settings_.schedule,
                                         .max_norm = settings_.max_grad_norm};
  if (is_adafactor()) adafactor_call_ = factored_slots_.upload(device, participant);
  return participant;
}

void OptimizerImpl::apply(Device device, const kernels::Participant& participant) const {
  if (is_adafactor()) return kernels::dispatch("step", device, adafactor_call_);
  kernels::dispatch("step", device, kernels::ApplyUpdate{participant.table, participant.coefficients});
}

void OptimizerImpl::mark_written() {
  for (const Parameter& parameter : parameters_) {
    if (parameter.takes_part()) ++version(parameter.tensor);
  }
  // Only now, because parameters that are slices of one tensor share its version.
  for (const Parameter& parameter : parameters_) {
    if (!parameter.takes_part() || !parameter.copy_was_current) continue;
    ++version(parameter.leaf->copy);
    parameter.leaf->copy_version = version(parameter.tensor);
  }
}

void OptimizerImpl::start_report(const Tensor& status) {
  reports_.push_back(kernels::runtime(status.device()).start_read(data(status), sizeof(kernels::StepStatus)));
}

void OptimizerImpl::check_reports(std::span<OptimizerImpl* const> optimizers, size_t leave_pending) {
  int64_t run = 0;
  std::string cause;
  for (OptimizerImpl* optimizer : optimizers) {
    for (auto& reports = optimizer->reports_; reports.size() > leave_pending;) {
      const auto status = *static_cast<const kernels::StepStatus*>(reports.front()->wait());
      reports.pop_front();
      if (status.faulted != 0 && optimizer->distributed_) {
        // Every rank has to throw here, and only here, whichever of them met the index.
        for (OptimizerImpl* each : optimizers) each->reports_.clear();
        synchronize(optimizer->status_.device());
        fail(
            "step: steps were skipped because an index was out of range on one of the ranks, whose own error "
            "gives the value");
      }
      // This raises the bad index, unless a read already has.
      if (status.faulted != 0) synchronize(optimizer->status_.device());
      if (status.skipped_in_a_row >= optimizer->settings_.max_consecutive_skips)
        run = status.skipped_in_a_row;
      if (status.faulted != 0) cause = "an index was out of range";
      if (status.culprit >= 0)
        cause = "the gradient of " + optimizer->describe(status.culprit) + " was not finite";
    }
  }
  if (run == 0) return;
  for (OptimizerImpl* optimizer : optimizers) optimizer->reports_.clear();
  fail("step: ", run, " steps in a row were skipped, the last because ",
       cause.empty() ? "another optimizer or rank in the step had a non-finite gradient" : cause,
       "; check the data and the loss, lower the learning rate, or use bf16 if fp16 activations overflow");
}

kernels::StepStatus OptimizerImpl::read_status(const char* op) {
  kernels::refuse_read_in_capture(op);
  check_reports(std::array{this}, 0);
  kernels::StepStatus status;
  kernels::runtime(status_.device()).read(&status, data(status_), sizeof status);
  return status;
}

optim::StepResult OptimizerImpl::step(std::span<OptimizerImpl* const> optimizers, Reducer* reducer) {
  const auto modes = plain_modes();
  for (const OptimizerImpl* optimizer : optimizers) {
    if (reducer == nullptr) reducer = reducer_of("step", optimizer->leaves_);
  }
  if (reducer != nullptr) refuse_ranks_in_capture("step");
  Reducer* sharing = reducer != nullptr && reduce(optimizers, *reducer) ? reducer : nullptr;
  for (OptimizerImpl* optimizer : optimizers) optimizer->distributed_ = reducer != nullptr;

  OptimizerImpl& leader = *optimizers.front();
  std::optional<Device> gradient_device;
  for (const OptimizerImpl* optimizer : optimizers) optimizer->check_gradients(gradient_device);
  const Device device = gradient_device.value_or(leader.parameters_.front().leaf->device);

  std::vector<LossScale*> scales;
  std::vector<kernels::Participant> participants;
  participants.reserve(optimizers.size());
  for (OptimizerImpl* optimizer : optimizers)
    participants.push_back(optimizer->prepare(device, scales, sharing));
  std::vector<kernels::ScaleUpdate> scale_updates;
  for (LossScale* scale : scales) {
    note_scale(*scale);
    scale->move_to(device);
    scale_updates.push_back({data<float>(scale->scale), data<kernels::ScaleCounters>(scale->counters),
                             scale->growth_interval, scale->new_backward});
  }
  optim::StepResult result{.grad_norm = allocate("step", std::ssize(optimizers), DType::F32, device),
                           .skipped = allocate("step", {}, DType::Bool, device)};
  // The CPU raises a bad index at once, so it never has one pending.
  const Tensor faulted_ranks =
      reducer != nullptr && device.is_cuda() ? count_faulted_ranks(device, *reducer) : Tensor();
  const kernels::Settle settle{.participants = leader.participant_table_.assign(device, participants),
                               .participant_count = std::ssize(participants),
                               .scales = leader.scale_table_.assign(device, scale_updates),
                               .scale_count = std::ssize(scale_updates),
                               .fault = kernels::runtime(device).fault(),
                               .faulted_ranks = data<double>(faulted_ranks),
                               .norms = data<float>(result.grad_norm),
                               .skipped = data<bool>(result.skipped)};

  // All memory is in hand, so running out of it cannot leave the step half done.
  for (size_t i = 0; i < optimizers.size(); ++i)
    optimizers[i]->slots_.measure("step", participants[i].table, device, sharing);
  kernels::dispatch("step", device, settle);
  for (size_t i = 0; i < optimizers.size(); ++i) optimizers[i]->apply(device, participants[i]);

  for (LossScale* scale : scales) scale->new_backward = false;
  for (OptimizerImpl* optimizer : optimizers) optimizer->mark_written();
  if (step_in_capture != nullptr) {
    for (OptimizerImpl* optimizer : optimizers) StepHook::of(*optimizer)->end_step(optimizers);
    return result;
  }
  for (OptimizerImpl* optimizer : optimizers) optimizer->start_report(optimizer->status_);
  check_reports(optimizers, device.is_cuda() ? kReportLag : 0);
  return result;
}

}  // namespace lockstep::detail
