// An optimizer's parameters and state. Its step is in step.cc.

#include <algorithm>
#include <unordered_map>

#include <lockstep/core/creation.h>
#include <lockstep/core/ops/loading.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/capture.h>
#include <lockstep/optim/step/optimizer_impl.h>
#include <lockstep/optim/step/state_names.h>

namespace lockstep::detail {

namespace {

/// The leading fields of `kernels::StepStatus`.
constexpr std::array kCounterKeys{"applied_steps", "skipped_steps", "consecutive_skips"};

void check_schedule(const char* op, const optim::Schedule& schedule) {
  using optim::Decay;
  if (schedule.warmup_steps < 0)
    fail(op, ": the schedule's warmup_steps cannot be negative, got ", schedule.warmup_steps);
  const bool ends =
      schedule.decay == Decay::Linear || schedule.decay == Decay::Cosine || schedule.decay == Decay::OneCycle;
  if (ends && schedule.total_steps <= schedule.warmup_steps) {
    fail(op, ": the schedule's total_steps must exceed its warmup_steps, got ", schedule.total_steps, " and ",
         schedule.warmup_steps);
  }
  if (schedule.decay == Decay::InverseSqrt && schedule.warmup_steps == 0)
    fail(op, ": an InverseSqrt schedule needs warmup_steps, which set its time scale");
  if (schedule.decay == Decay::Step && schedule.step_size < 1)
    fail(op, ": a Step schedule needs a step_size of at least 1, got ", schedule.step_size);
  check_setting(op, "the schedule's gamma", schedule.gamma);
  check_probability(op, "the schedule's min_lr_rate", schedule.min_lr_rate);
  if (schedule.decay == Decay::CosineWarmRestarts &&
      (schedule.step_size < 1 || schedule.t_mult < 1 || schedule.t_mult > 1000)) {
    fail(op,
         ": a CosineWarmRestarts schedule needs a step_size of at least 1 and a t_mult from 1 to 1000, got ",
         schedule.step_size, " and ", schedule.t_mult);
  }
  if (schedule.decay != Decay::OneCycle) return;
  check_probability(op, "the schedule's pct_start", schedule.pct_start);
  if (!(schedule.div_factor > 0 && schedule.final_div_factor > 0))
    fail(op, ": the schedule's div_factor and final_div_factor must be positive, got ", schedule.div_factor,
         " and ", schedule.final_div_factor);
  if (schedule.warmup_steps != 0 || schedule.min_lr_rate != 0)
    fail(op,
         ": a OneCycle schedule takes no warmup_steps or min_lr_rate; set pct_start and final_div_factor");
}

void check_options(const char* op, const StepOptions& options) {
  check_schedule(op, options.schedule);
  if (!(options.max_grad_norm > 0))
    fail(op, ": max_grad_norm must be positive, got ", options.max_grad_norm,
         "; leave it out for no clipping");
  if (options.max_consecutive_skips < 1)
    fail(op, ": max_consecutive_skips must be at least 1, got ", options.max_consecutive_skips);
}

/// The rule's defaults, overridden by what `group` sets.
kernels::Hyperparameters resolved_settings(const Rule& rule, const optim::ParamGroup& group) {
  kernels::Hyperparameters settings = rule.defaults;
  settings.lr = group.lr.value_or(settings.lr);
  settings.weight_decay = group.weight_decay.value_or(settings.weight_decay);
  check_setting(rule.name, "lr", settings.lr);
  check_setting(rule.name, "weight_decay", settings.weight_decay);
  rule.resolve(group, settings);
  return settings;
}

}  // namespace

OptimizerImpl::OptimizerImpl(std::unique_ptr<Rule> rule, const std::vector<optim::ParamGroup>& groups,
                             const StepOptions& options)
    : rule_(std::move(rule)), options_(options) {
  const char* op = rule_->name;
  resolved_settings(*rule_, {});  // a bad default is refused even if every group overrides it
  check_options(op, options);
  if (groups.size() > INT16_MAX)
    fail(op, ": there can be at most ", INT16_MAX, " parameter groups, got ", groups.size());
  std::unordered_map<const Leaf*, size_t> group_of;
  for (size_t g = 0; g < groups.size(); ++g) {
    groups_.push_back(resolved_settings(*rule_, groups[g]));
    for (const Tensor& tensor : distinct_leaves(op, groups[g].params)) {
      Leaf* leaf = leaf_of(tensor);
      const auto [first, is_new] = group_of.emplace(leaf, g);
      if (is_new) {
        parameters_.push_back(
            {tensor, leaf, static_cast<int16_t>(g), rule_->state_for(leaf->shape, groups_[g])});
        leaves_.push_back(leaf);
      } else if (groups_[first->second] != groups_[g]) {
        fail(op, ": ", leaf->describe("a parameter"), " is in groups ", first->second, " and ", g,
             ", whose settings differ; list it in one");
      }
    }
  }
  if (parameters_.empty()) fail(op, ": the list of parameters is empty");
  check_layout();

  const TensorOptions counters{.dtype = DType::I64, .device = parameters_.front().tensor.device()};
  steps_ = zeros(std::ssize(parameters_), counters);
  status_ = zeros(sizeof(kernels::StepStatus) / sizeof(int64_t), counters);
  const auto total_group = std::make_shared<TotalGroup>();
  for (Leaf* leaf : leaves_) {
    leaf->gradient.join(total_group);
    if (!rule_->is_elementwise()) ++leaf->shard.whole_tensor_rules;
  }
}

OptimizerImpl::~OptimizerImpl() {
  if (rule_->is_elementwise()) return;
  for (Leaf* leaf : leaves_) --leaf->shard.whole_tensor_rules;
}

std::string OptimizerImpl::describe(size_t parameter) const {
  return parameters_[parameter].leaf->describe(concat("parameter ", parameter));
}

void OptimizerImpl::check_layout() const {
  std::vector<std::pair<uintptr_t, size_t>> starts;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor& tensor = parameters_[i].tensor;
    if (!tensor.is_contiguous())
      fail(rule_->name, ": ", describe(i),
           " is a strided view or channels-last; make the parameter from a contiguous() copy");
    if (tensor.numel() > 0) starts.emplace_back(reinterpret_cast<uintptr_t>(data(tensor)), i);
  }
  std::ranges::sort(starts);
  for (size_t i = 1; i < starts.size(); ++i) {
    const Tensor& before = parameters_[starts[i - 1].second].tensor;
    if (starts[i - 1].first + byte_size(before) > starts[i].first) {
      fail(rule_->name, ": ", describe(starts[i - 1].second), " and ", describe(starts[i].second),
           " are different tensors that share memory; to tie them, use the same tensor for both");
    }
  }
}

void OptimizerImpl::zero_grad() {
  for (Leaf* leaf : leaves_) leaf->zero_grad();
}

kernels::Hyperparameters& OptimizerImpl::group(const char* op, size_t index) {
  kernels::refuse_in_capture(op);
  if (index >= groups_.size()) fail(op, ": group ", index, " is out of range; there are ", groups_.size());
  return groups_[index];
}

std::vector<Tensor> OptimizerImpl::parameters() const {
  std::vector<Tensor> tensors;
  tensors.reserve(parameters_.size());
  for (const OptimizedParameter& parameter : parameters_) tensors.push_back(parameter.tensor);
  return tensors;
}

std::vector<double> OptimizerImpl::rates() const {
  std::vector<double> result(groups_.size());
  std::ranges::transform(groups_, result.begin(), &kernels::Hyperparameters::lr);
  return result;
}

StateDict OptimizerImpl::shared_state(
    const std::function<Tensor(const Shape&, DType, const Gather&)>& stand_in) {
  read_status();
  StateDict state;
  for (int i = 0; i < std::ssize(kCounterKeys); ++i) state[kCounterKeys[i]] = status_[i];
  if (rule_->why_lr_is_fixed() == nullptr) state["lr"] = tensor(rates());
  for (size_t i = 0; i < parameters_.size(); ++i) {
    state[key_of(i, "step")] = steps_[static_cast<int64_t>(i)];
    for (const ParameterState& entry : parameters_[i].state) {
      if (!entry.value.defined()) continue;
      const Gather gather = [this, &entry, i](const std::string& action) {
        return shards_.gather(entry, concat(action, ", for ", key_of(i, entry.name)));
      };
      state[key_of(i, entry.name)] =
          entry.sharding.is_sharded() ? stand_in(entry.shape, entry.value.dtype(), gather) : entry.value;
    }
  }
  return state;
}

std::function<void()> OptimizerImpl::remember() {
  read_status();
  return [this, steps = steps_.clone(), status = status_.clone(),
          rest = std::tuple(groups_, parameters_, shards_, restored_at_, steps_on_ranks_)] {
    steps_.copy_(steps);
    status_.copy_(status);
    std::tie(groups_, parameters_, shards_, restored_at_, steps_on_ranks_) = rest;
  };
}

void OptimizerImpl::load_state_dict(const StateDict& state, const Placeholders& placeholders) {
  const char* op = "load_state_dict";
  kernels::refuse_in_capture(op);
  const auto modes = plain_modes();
  // All is read and checked into copies first, so that an error changes nothing.
  StateDict used;
  const auto find = [&](const std::string& key) {
    const auto entry = state.find(key);
    if (entry == state.end() || !entry->second.defined())
      fail(op, ": ", key,
           " is missing; was this state saved by another kind of optimizer, or for other parameters?");
    return used[key] = entry->second;
  };
  const auto take = [&](const std::string& key, const Shape& shape, DType dtype) {
    check_loadable(op, key, find(key), shape, dtype);
    return used[key];
  };
  const auto count = [&](const std::string& key) {
    const auto value = take(key, {}, DType::I64).item<int64_t>();
    if (value < 0) fail(op, ": ", key, " cannot be negative, got ", value);
    return value;
  };

  std::vector<int64_t> status(status_.numel());
  std::ranges::transform(kCounterKeys, status.begin(), count);
  std::vector<kernels::Hyperparameters> groups = groups_;
  if (rule_->why_lr_is_fixed() == nullptr) {
    const std::vector<double> rates = take("lr", std::ssize(groups), DType::F64).to_vector<double>();
    for (size_t g = 0; g < groups.size(); ++g) {
      groups[g].lr = rates[g];
      check_setting(op, "lr", rates[g]);
    }
  }
  std::vector<int64_t> steps;
  std::vector<OptimizedParameter> parameters = parameters_;
  for (size_t i = 0; i < parameters.size(); ++i) {
    steps.push_back(count(key_of(i, "step")));
    for (ParameterState& entry : parameters[i].state) {
      const std::string key = key_of(i, entry.name);
      entry.value = steps[i] == 0 && !state.contains(key) ? Tensor() : find(key);
      if (entry.value.defined()) check_shape(op, key.c_str(), entry.value, entry.shape);
    }
  }
  check_names(op, state, used);

  StateShards shards;
  shards.plan_load(parameters);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Tensor& weight = parameters[i].tensor;
    const DType dtype = kernels::compute_dtype(weight.dtype());
    for (ParameterState& entry : parameters[i].state) {
      if (!entry.value.defined()) continue;
      const auto [begin, size] = shards.own_piece(entry);
      const Tensor saved = placeholders.read(entry.value, begin, size).view(shards.own_shape(entry));
      check_loadable(op, key_of(i, entry.name), saved, saved.shape(), dtype);
      entry.value = allocate(op, saved.shape(), dtype, weight.device()).copy_(saved);
      // An earlier release let it overflow, and it would never come down again.
      if (entry.name == std::string_view("exp_avg_sq")) entry.value.clamp_({}, largest_finite(dtype));
    }
  }

  steps_.copy_(tensor(steps));
  status_.copy_(tensor(status));
  groups_ = std::move(groups);
  parameters_ = std::move(parameters);
  shards_ = std::move(shards);
  pending_statuses_.clear();
  restored_at_ = status[0];
  steps_on_ranks_ = 0;
}

}  // namespace lockstep::detail
