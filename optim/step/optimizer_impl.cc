// An optimizer's parameters and state. Its step is in step.cc.

#include <algorithm>
#include <unordered_map>

#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/capture.h>
#include <lockstep/optim/step/optimizer_impl.h>

namespace lockstep::detail {

using kernels::Rule;

namespace {

/// The leading fields of `kernels::StepStatus`.
constexpr std::array kCounterKeys{"applied_steps", "skipped_steps", "consecutive_skips"};

std::string step_key(size_t parameter) { return concat(parameter, ".step"); }

}  // namespace

OptimizerImpl::OptimizerImpl(const OptimizerSettings& settings, const std::vector<optim::ParamGroup>& groups)
    : settings_(settings) {
  const char* op = settings.name;
  validate(settings);
  if (groups.size() > INT16_MAX)
    fail(op, ": there can be at most ", INT16_MAX, " parameter groups, got ", groups.size());
  std::unordered_map<const Leaf*, size_t> group_of;
  for (size_t g = 0; g < groups.size(); ++g) {
    groups_.push_back(resolve(settings, groups[g]));
    for (const Tensor& tensor : distinct_leaves(op, groups[g].params)) {
      Leaf* leaf = leaf_of(tensor);
      const auto [first, is_new] = group_of.emplace(leaf, g);
      if (is_new) {
        parameters_.push_back({.tensor = tensor, .leaf = leaf, .group = static_cast<int16_t>(g)});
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
  const auto cohort = std::make_shared<WeightGroup>();
  for (const Parameter& parameter : parameters_) parameter.leaf->cohort = cohort;
}

std::string OptimizerImpl::describe(size_t parameter) const {
  return parameters_[parameter].leaf->describe(concat("parameter ", parameter));
}

void OptimizerImpl::check_layout() const {
  std::vector<std::pair<uintptr_t, size_t>> starts;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor& tensor = parameters_[i].tensor;
    if (!tensor.is_contiguous())
      fail(settings_.name, ": ", describe(i),
           " is a strided view; make the parameter from a contiguous() copy");
    if (tensor.numel() > 0) starts.emplace_back(reinterpret_cast<uintptr_t>(data(tensor)), i);
  }
  std::ranges::sort(starts);
  for (size_t i = 1; i < starts.size(); ++i) {
    const Tensor& before = parameters_[starts[i - 1].second].tensor;
    if (starts[i - 1].first + byte_size(before) > starts[i].first) {
      fail(settings_.name, ": ", describe(starts[i - 1].second), " and ", describe(starts[i].second),
           " are different tensors that share memory; to tie them, use the same tensor for both");
    }
  }
}

bool OptimizerImpl::has_moment(const Parameter& parameter, int moment) const {
  const kernels::Hyperparameters& group = groups_[parameter.group];
  if (group.rule == Rule::Adam || group.rule == Rule::AdamW) return moment != kRows;
  if (moment == kFirst) return group.beta1 != 0;
  return is_adafactor() && (moment == kSecond || parameter.leaf->shape.size() >= 2);
}

Shape OptimizerImpl::moment_shape(const Parameter& parameter, int moment) const {
  const Shape& shape = parameter.leaf->shape;
  if (moment == kFirst || !has_moment(parameter, kRows)) return shape;
  const int rows = shape.size() - 2;
  return join(part(shape, 0, rows), {shape[moment == kRows ? rows : rows + 1]});
}

std::string OptimizerImpl::moment_key(size_t parameter, int moment) const {
  const auto has = [&](Moment other) { return has_moment(parameters_[parameter], other); };
  if (moment == kFirst) return concat(parameter, has(kSecond) ? ".exp_avg" : ".momentum_buffer");
  return concat(parameter, ".exp_avg_sq", moment == kRows ? "_row" : has(kRows) ? "_col" : "");
}

void OptimizerImpl::zero_grad() {
  for (const Parameter& parameter : parameters_) parameter.leaf->clear_grad();
}

kernels::Hyperparameters& OptimizerImpl::group(const char* op, size_t index) {
  kernels::refuse_in_capture(op);
  if (index >= groups_.size()) fail(op, ": group ", index, " is out of range; there are ", groups_.size());
  return groups_[index];
}

std::vector<Tensor> OptimizerImpl::parameters() const {
  std::vector<Tensor> tensors;
  tensors.reserve(parameters_.size());
  for (const Parameter& parameter : parameters_) tensors.push_back(parameter.tensor);
  return tensors;
}

StateDict OptimizerImpl::shared_state() {
  read_status();
  StateDict state;
  for (int i = 0; i < std::ssize(kCounterKeys); ++i) state[kCounterKeys[i]] = status_[i];
  std::vector<double> rates;
  rates.reserve(groups_.size());
  for (const kernels::Hyperparameters& group : groups_) rates.push_back(group.lr);
  if (!has_relative_step()) state["lr"] = tensor(rates);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    state[step_key(i)] = steps_[static_cast<int64_t>(i)];
    for (int k = 0; k < kMoments; ++k) {
      if (parameters_[i].moments[k].defined()) state[moment_key(i, k)] = parameters_[i].moments[k];
    }
  }
  return state;
}

void OptimizerImpl::load_state_dict(const StateDict& state) {
  const char* op = "load_state_dict";
  kernels::refuse_in_capture(op);
  const auto modes = plain_modes();
  StateDict used;
  const auto take = [&](const std::string& key, const Shape& shape) {
    const auto entry = state.find(key);
    if (entry == state.end() || !entry->second.defined())
      fail(op, ": ", key,
           " is missing; was this state saved by another kind of optimizer, or for other parameters?");
    check_shape(op, key.c_str(), entry->second, shape);
    return used[key] = entry->second;
  };
  const auto count = [&](const std::string& key) {
    const auto value = take(key, {}).item<int64_t>();
    if (value < 0) fail(op, ": ", key, " cannot be negative, got ", value);
    return value;
  };

  std::vector<int64_t> status(status_.numel());
  std::ranges::transform(kCounterKeys, status.begin(), count);
  std::vector<kernels::Hyperparameters> groups = groups_;
  if (!has_relative_step()) {
    const std::vector<double> rates = take("lr", std::ssize(groups)).to_vector<double>();
    for (size_t g = 0; g < groups.size(); ++g) {
      groups[g].lr = rates[g];
      validate(op, groups[g]);
    }
  }
  std::vector<int64_t> steps;
  std::vector<Parameter> parameters = parameters_;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Tensor& weight = parameters[i].tensor;
    steps.push_back(count(step_key(i)));
    parameters[i].moments = {};
    for (int k = 0; k < kMoments; ++k) {
      if (!has_moment(parameters[i], k) || (steps[i] == 0 && !state.contains(moment_key(i, k)))) continue;
      const Shape shape = moment_shape(parameters[i], k);
      parameters[i].moments[k] = allocate(op, shape, kernels::compute_dtype(weight.dtype()), weight.device())
                                     .copy_(take(moment_key(i, k), shape));
    }
  }
  check_names(op, state, used);

  steps_.copy_(tensor(steps));
  status_.copy_(tensor(status));
  groups_ = std::move(groups);
  parameters_ = std::move(parameters);
  reports_.clear();
  restored_at_ = status[0];
}

}  // namespace lockstep::detail
