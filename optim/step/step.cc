// An optimizer's step, as one transaction: every parameter of every optimizer in it is updated, or none is,
// and that on every rank.
//
// Whether to skip depends on the gradients' values, and reading those would make the host wait for the GPU.
// So the host only describes the step, in tables, and the device decides (kernels/calls/update.h). The host
// learns the outcome later: each step copies its status to the host, and step 20 reads that of step 12, which
// has long arrived. Only then can it raise an error, such as for too many skips in a row.
//
// A sharded step (core/autograd/sharding.h) is the same, on this rank's pieces. The ranks share their chunks'
// norms before the decision, so all make the same one, and hand each other the new weights at the end.

#include <algorithm>
#include <unordered_set>

#include <lockstep/core/autograd/replay_hooks.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/math/walk.h>
#include <lockstep/kernels/runtime/dispatch.h>
#include <lockstep/optim/step/optimizer_impl.h>
#include <lockstep/optim/step/step_hook.h>

namespace lockstep::detail {
namespace {

constexpr int64_t kStateAlignment = 64;  // elements

bool takes_part(const OptimizedParameter& parameter) {
  return parameter.leaf->has_grad() && parameter.leaf->shape.numel() > 0;
}

}  // namespace

/// What a step has built and allocated before it changes anything.
struct OptimizerImpl::Transaction {
  Device device;
  std::vector<LossScale*> scales = {};
  std::vector<kernels::Participant> participants = {};
  std::vector<ParameterState*> new_state = {};
  Tensor faulted_ranks = {};  ///< how many have met an index out of range that has not been raised yet
  kernels::Settle settle = {};
  Tensor staging = {};  ///< for the gathering of sharded weights
  optim::StepResult result = {};
};

/// Everything that has to be equal across ranks, the likeliest difference first.
std::string OptimizerImpl::describe_settings() const {
  std::string text = concat(rule_->name, " with lr");
  for (const kernels::Hyperparameters& group : groups_) text += " " + exactly(group.lr);
  if (restored_at_ != 0) text += concat(", loaded at step ", restored_at_);
  // A rank that ran out of memory in a step, and caught that, is one behind the others.
  text += concat(", after ", steps_on_ranks_, " steps together");
  // Naming each field means that a new one does not compile until it is compared too.
  const auto& [decay, warmup_steps, total_steps, step_size, gamma, min_lr_rate, t_mult, pct_start, div_factor,
               final_div_factor] = options_.schedule;
  std::vector<double> rest{options_.max_grad_norm,
                           gamma,
                           min_lr_rate,
                           pct_start,
                           div_factor,
                           final_div_factor,
                           static_cast<double>(options_.max_consecutive_skips)};
  for (const int64_t number : {static_cast<int64_t>(decay), warmup_steps, total_steps, step_size, t_mult})
    rest.push_back(number);
  for (const kernels::Hyperparameters& group : groups_) {
    rest.insert(rest.end(), {static_cast<double>(group.rule), group.weight_decay});
    std::ranges::copy(rule_->own_settings(group), std::back_inserter(rest));
  }
  size_t digest = 0;
  const auto mix = [&](size_t value) { digest = digest * 31 + value; };
  for (const double value : rest) mix(std::hash<double>()(value));
  for (const OptimizedParameter& parameter : parameters_) {
    mix(parameter.group);
    if (shards_.group() == nullptr) continue;
    for (const ParameterState& state : parameter.state) {
      if (state.sharding.is_sharded()) mix(state.sharding.offset);
    }
  }
  return concat(text, " (other options: #", digest % 1000000007, ")");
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
    if (!takes_part(parameters_[i])) continue;
    const Leaf& leaf = *parameters_[i].leaf;
    leaf.check_not_spoiled("step");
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

/// Makes the state that is missing, and moves the rest to where its parameter is now. New state shares one
/// zeroed allocation per dtype, so that even a first step has no launch per tensor.
void OptimizerImpl::prepare_state(Device device, std::vector<ParameterState*>& made) {
  for (const DType dtype : {DType::F32, DType::F64}) {
    std::vector<std::pair<ParameterState*, int64_t>> missing;  // with their offsets
    int64_t size = 0;
    for (OptimizedParameter* parameter : stepped_) {
      if (parameter->leaf->dtype != dtype) continue;
      for (ParameterState& state : parameter->state) {
        if (!state.value.defined()) {
          made.push_back(&state);
          state.sharding = parameter->leaf->shard.sharding;
          missing.emplace_back(&state, size);
          size += kernels::round_up(shards_.own_piece(state).size, kStateAlignment);
        } else if (state.value.impl().device != device || state.value.impl().dtype != dtype) {
          state.value = state.value.to(device).to(dtype);
        }
      }
    }
    if (missing.empty()) continue;
    const Tensor flat = allocate("step", std::max(size, kStateAlignment), dtype, device);
    kernels::runtime(device).zero(data(flat), byte_size(flat));
    for (const auto& [state, offset] : missing) {
      const Shape shape = shards_.own_shape(*state);
      state->value = make_view(flat, shape, kernels::contiguous_strides(shape), offset);
    }
  }
}

void OptimizerImpl::add_slot(OptimizedParameter& parameter, std::vector<LossScale*>& scales) {
  const Leaf& leaf = *parameter.leaf;
  std::optional<Piece> piece;
  if (leaf.shard.group != nullptr)
    piece = leaf.shard.sharding.piece_of(leaf.shard.group->rank(), leaf.shape.numel());
  const int64_t begin = piece ? piece->begin : 0;
  kernels::Slot& slot = slots_.add(leaf, piece);
  slot.weight = kernels::advance(data(parameter.tensor), leaf.dtype, begin);
  slot.parameter = static_cast<int32_t>(&parameter - parameters_.data());
  slot.group = parameter.group;
  note_copy(parameter.tensor);
  // A stale 16-bit copy is left stale: if the step were skipped, it would not be written.
  if (leaf.half_copy.is_current(version(parameter.tensor))) {
    slot.copy_dtype = leaf.half_copy.values().impl().dtype;
    slot.copy = kernels::advance(data(leaf.half_copy.values()), slot.copy_dtype, begin);
  }
  if (piece) {
    const LeafShard& shard = leaf.shard;
    sharded_weights_.push_back({data(parameter.tensor), leaf.shape.numel(), leaf.dtype, shard.sharding,
                                shard.bucket, slot.copy != nullptr ? data(leaf.half_copy.values()) : nullptr,
                                slot.copy_dtype});
  }
  for (const auto& scale : leaf.gradient.scales()) {
    if (std::ranges::find(scales, scale.get()) == scales.end()) scales.push_back(scale.get());
  }
}

/// Builds this optimizer's tables on the device, and adds its loss scales and its new state to `t`.
kernels::Participant OptimizerImpl::prepare(Transaction& t, Reducer* sharing) {
  const Device device = t.device;
  StepHook* hook = StepHook::of(*this);
  if (hook != nullptr) hook->begin_step();
  steps_ = steps_.to(device);
  status_ = status_.to(device);
  stepped_.clear();
  for (const bool local : {false, true}) {  // `Slots` wants the local ones last
    for (OptimizedParameter& parameter : parameters_) {
      if (parameter.leaf->local == local && takes_part(parameter)) stepped_.push_back(&parameter);
    }
  }
  prepare_state(device, t.new_state);
  slots_.clear();
  sharded_weights_.clear();
  for (OptimizedParameter* parameter : stepped_) add_slot(*parameter, t.scales);
  rule_->prepare(device, stepped_, slots_.rows());
  coefficients_.reserve(device, parameters_.size() * sizeof(kernels::Coefficients<double>));
  const auto* groups = hook != nullptr ? hook->groups() : group_table_.assign(device, groups_);
  return {.table = slots_.upload(device, sharing),
          .groups = groups,
          .steps = data<int64_t>(steps_),
          .coefficients = coefficients_.data<kernels::Coefficients<double>>(),
          .status = data<kernels::StepStatus>(status_),
          .schedule = options_.schedule,
          .max_norm = options_.max_grad_norm};
}

/// The host cannot know whether the step applies, so it counts as a write either way.
void OptimizerImpl::mark_written() {
  for (const OptimizedParameter* parameter : stepped_) ++version(parameter->tensor);
  // In a second loop, because parameters that are slices of one tensor share its version.
  for (size_t i = 0; i < stepped_.size(); ++i) {
    if (slots_.rows()[i].copy == nullptr) continue;
    HalfCopy& copy = stepped_[i]->leaf->half_copy;
    ++version(copy.values());
    copy.mark_current(version(stepped_[i]->tensor));
  }
}

void OptimizerImpl::start_status_read(const Tensor& status) {
  pending_statuses_.push_back(
      kernels::runtime(status.device()).start_read(data(status), sizeof(kernels::StepStatus)));
}

/// Reads the statuses of earlier steps, all but the last `leave_pending`, and raises what they report.
void OptimizerImpl::check_statuses(std::span<OptimizerImpl* const> optimizers, size_t leave_pending) {
  int64_t run = 0;
  std::string cause;
  for (OptimizerImpl* optimizer : optimizers) {
    for (auto& pending = optimizer->pending_statuses_; pending.size() > leave_pending;) {
      const auto status = *static_cast<const kernels::StepStatus*>(pending.front()->wait());
      pending.pop_front();
      if (status.faulted != 0 && optimizer->distributed_) {
        // Every rank has to throw here, and only here, whichever of them met the index.
        for (OptimizerImpl* each : optimizers) each->pending_statuses_.clear();
        synchronize(optimizer->status_.device());
        fail(
            "step: steps were skipped because an index was out of range on one of the ranks, whose own error "
            "gives the value");
      }
      // This raises the bad index, unless a read already has.
      if (status.faulted != 0) synchronize(optimizer->status_.device());
      if (status.skipped_in_a_row >= optimizer->options_.max_consecutive_skips) run = status.skipped_in_a_row;
      if (status.faulted != 0) cause = "an index was out of range";
      if (status.culprit >= 0)
        cause = "the gradient of " + optimizer->describe(status.culprit) + " was not finite";
    }
  }
  if (run == 0) return;
  for (OptimizerImpl* optimizer : optimizers) optimizer->pending_statuses_.clear();
  fail("step: ", run, " steps in a row were skipped, the last because ",
       cause.empty() ? "another optimizer or rank in the step had a non-finite gradient" : cause,
       "; check the data and the loss, lower the learning rate, or use bf16 if fp16 activations overflow");
}

kernels::StepStatus OptimizerImpl::read_status(const char* op) {
  kernels::refuse_read_in_capture(op);
  check_statuses(std::array{this}, 0);
  kernels::StepStatus status;
  kernels::runtime(status_.device()).read(&status, data(status_), sizeof status);
  return status;
}

/// Returns the staging array. The weights travel bucket by bucket, as they were cut into even shares.
Tensor OptimizerImpl::prepare_weight_gather(std::span<OptimizerImpl* const> optimizers, Device device,
                                            const ShardGroup& shards) {
  OptimizerImpl& leader = *optimizers.front();
  if (optimizers.size() == 1) return leader.weight_gather_.prepare(shards, device, leader.sharded_weights_);
  std::vector<PieceGather::Part> parts;
  std::unordered_set<const Leaf*> seen;  // two optimizers may share a parameter
  for (const OptimizerImpl* optimizer : optimizers) {
    auto part = optimizer->sharded_weights_.begin();
    for (const OptimizedParameter* parameter : optimizer->stepped_) {
      if (parameter->leaf->shard.group == nullptr) continue;
      if (seen.insert(parameter->leaf).second) parts.push_back(*part);
      ++part;
    }
  }
  return leader.weight_gather_.prepare(shards, device, parts);
}

void OptimizerImpl::begin_transaction(std::span<OptimizerImpl* const> optimizers, Transaction& t,
                                      Reducer* reducer, Reducer* sharing) {
  const Device device = t.device;
  t.participants.reserve(optimizers.size());
  for (OptimizerImpl* optimizer : optimizers) t.participants.push_back(optimizer->prepare(t, sharing));
  std::vector<kernels::ScaleUpdate> scale_updates;
  for (LossScale* scale : t.scales) {
    note_scale(*scale);
    scale->move_to(device);
    scale_updates.push_back(scale->update());
  }
  t.result = {.grad_norm = allocate("step", std::ssize(optimizers), DType::F32, device),
              .skipped = allocate("step", {}, DType::Bool, device)};
  // The CPU raises a bad index at once, so it never has one pending.
  if (reducer != nullptr && device.is_cuda())
    t.faulted_ranks =
        borrow(&kernels::runtime(device).fault()->pending, {}, DType::I32, device).to(DType::F64);
  OptimizerImpl& leader = *optimizers.front();
  t.settle = {.participants = leader.participant_table_.assign(device, t.participants),
              .participant_count = std::ssize(t.participants),
              .scales = leader.scale_table_.assign(device, scale_updates),
              .scale_count = std::ssize(scale_updates),
              .fault = kernels::runtime(device).fault(),
              .faulted_ranks = data<double>(t.faulted_ranks),
              .norms = data<float>(t.result.grad_norm),
              .skipped = data<bool>(t.result.skipped)};
}

/// Collective. A rank must not go on if another has run out of memory, since it would wait for that one's
/// pieces.
void OptimizerImpl::begin_sharded_transaction(std::span<OptimizerImpl* const> optimizers, Transaction& t,
                                              Reducer* reducer, Reducer* sharing, ShardGroup& shards) {
  try {
    shards.run_on_all("a sharded step, and has got its memory", [&] {
      begin_transaction(optimizers, t, reducer, sharing);
      t.staging = prepare_weight_gather(optimizers, t.device, shards);
    });
  } catch (...) {
    // All ranks must have the same state tensors, and some may have got further than others.
    for (ParameterState* state : t.new_state) *state = {state->name, state->shape};
    throw;
  }
}

/// Runs `Settle`, and then the rules that may throw. If one does, all that those have changed is put back.
void OptimizerImpl::decide(std::span<OptimizerImpl* const> optimizers, const Transaction& t,
                           ShardGroup* shards) {
  if (std::ranges::none_of(optimizers, [](const OptimizerImpl* each) { return each->rule_->may_throw(); }))
    return kernels::dispatch("step", t.device, t.settle);
  Undo undo;
  const auto attempt = [&] {
    const auto keep = [&](const Tensor& tensor) { undo.emplace_back(tensor, tensor.clone()); };
    for (const OptimizerImpl* optimizer : optimizers)
      std::ranges::for_each(std::array{optimizer->steps_, optimizer->status_}, keep);
    for (const LossScale* scale : t.scales)
      std::ranges::for_each(std::array{scale->own.scale, scale->own.counters}, keep);
    kernels::dispatch("step", t.device, t.settle);
    for (size_t i = 0; i < optimizers.size(); ++i)
      optimizers[i]->rule_->attempt(t.device, t.participants[i], undo);
  };
  try {
    shards != nullptr ? shards->run_on_all("a sharded step, and has run its updates", attempt) : attempt();
  } catch (...) {
    // Backwards, since two optimizers may share a parameter. A capture that fails has run nothing.
    for (auto entry = undo.rbegin(); step_in_capture == nullptr && entry != undo.rend(); ++entry)
      copy_into(entry->first, entry->second);
    throw;
  }
}

optim::StepResult OptimizerImpl::step(std::span<OptimizerImpl* const> optimizers, Reducer* reducer) {
  const auto modes = plain_modes();

  // 1. Agree with the other ranks, and reduce the gradients that have not been. `sharing` is set if some rank
  // has gradients that are local to it, whose norm all must then share.
  for (const OptimizerImpl* optimizer : optimizers) {
    if (reducer == nullptr) reducer = reducer_of("step", optimizer->leaves_);
  }
  if (reducer != nullptr) refuse_ranks_in_capture("step");
  Reducer* sharing = reducer != nullptr && reduce(optimizers, *reducer) ? reducer : nullptr;
  for (OptimizerImpl* optimizer : optimizers) optimizer->distributed_ = reducer != nullptr;

  // 2. Check, build the tables and allocate. Nothing after this can run out of memory and leave the step half
  // done.
  OptimizerImpl& leader = *optimizers.front();
  std::optional<Device> gradient_device;
  for (const OptimizerImpl* optimizer : optimizers) optimizer->check_gradients(gradient_device);
  const Device device = gradient_device.value_or(leader.parameters_.front().leaf->device);

  ShardGroup* shards = nullptr;
  for (OptimizerImpl* optimizer : optimizers) {
    if (reducer == nullptr && optimizer->shards_.group() == nullptr) continue;
    optimizer->shards_.reshard(optimizer->parameters_, optimizer->rule_->name);
    if (shards == nullptr) shards = optimizer->shards_.group();
  }
  Transaction t{device};
  shards != nullptr ? begin_sharded_transaction(optimizers, t, reducer, sharing, *shards)
                    : begin_transaction(optimizers, t, reducer, sharing);

  // 3. Measure, decide and apply, all on the device.
  finish_or_abandon(shards, [&] {
    if (t.faulted_ranks.defined()) reducer->share(t.faulted_ranks);
    for (size_t i = 0; i < optimizers.size(); ++i)
      optimizers[i]->slots_.measure("step", t.participants[i].table, device, sharing);
  });
  decide(optimizers, t, shards);
  finish_or_abandon(shards, [&] {
    for (size_t i = 0; i < optimizers.size(); ++i) optimizers[i]->rule_->apply(device, t.participants[i]);
    if (shards != nullptr) leader.weight_gather_.run(*shards, t.staging);
  });

  // 4. The host's bookkeeping, and the errors of earlier steps.
  for (LossScale* scale : t.scales) scale->note_step();
  for (OptimizerImpl* optimizer : optimizers) {
    optimizer->mark_written();
    if (reducer != nullptr) ++optimizer->steps_on_ranks_;
  }
  if (step_in_capture != nullptr) {
    for (OptimizerImpl* optimizer : optimizers) StepHook::of(*optimizer)->end_step(optimizers);
    return std::move(t.result);
  }
  for (OptimizerImpl* optimizer : optimizers) optimizer->start_status_read(optimizer->status_);
  check_statuses(optimizers, device.is_cuda() ? kStatusLag : 0);
  return std::move(t.result);
}

}  // namespace lockstep::detail
