#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/loading.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/modes.h>
#include <lockstep/optim/averaged_model.h>

namespace lockstep::detail {
namespace {

constexpr const char* kCountKey = "n_averaged";
constexpr std::string_view kModulePrefix = "module.";

/// Each of the averaged model's tensors with its counterpart, parameters or buffers.
std::vector<std::pair<Tensor, Tensor>> matched(const nn::NamedTensors& averaged,
                                               const nn::NamedTensors& model) {
  const char* op = "update_parameters";
  check_names(op, {model.begin(), model.end()}, {averaged.begin(), averaged.end()});
  const StateDict by_name(model.begin(), model.end());
  std::vector<std::pair<Tensor, Tensor>> pairs;
  for (const auto& [name, own] : averaged) {
    const Tensor& source = by_name.at(name);
    if (own.is_same(source))
      fail(op, ": ", name, " is the same tensor in both models; build the averaged one anew");
    check_shape(op, name.c_str(), source, own.shape());
    pairs.emplace_back(own, source);
  }
  return pairs;
}

}  // namespace

MovingAverage::MovingAverage(std::unique_ptr<nn::Module> averaged, const optim::AveragedModelOptions& options)
    : averaged_(std::move(averaged)), options_(options), count_(zeros({}, {.dtype = DType::I64})) {
  check_probability("AveragedModel", "decay", options.decay);
  averaged_->freeze();
}

void MovingAverage::update_parameters(const nn::Module& model, const Tensor& skipped) {
  const auto modes = plain_modes();
  const auto parameters = matched(averaged_->named_parameters(), model.named_parameters());
  const auto buffers = matched(averaged_->named_buffers(), model.named_buffers());
  if (parameters.empty()) fail("update_parameters: the model has no parameters");
  if (skipped.defined() && (skipped.dtype() != DType::Bool || skipped.dim() != 0))
    fail("update_parameters: skipped must be a bool scalar, as a step returns, got ", skipped.dtype(), " of ",
         skipped.shape());
  for (const auto& [own, source] : parameters) {
    if (element_size(own.dtype()) == 2)
      fail("update_parameters: the averaged model is ", own.dtype(),
           ", which would round updates away; keep it in f32");
  }
  const Device device = parameters.front().second.device();
  if (parameters.front().first.device() != device) averaged_->to(device);
  count_ = count_.to(device);
  const Tensor counts = skipped.defined() ? ~skipped.to(device) : full({}, true, {.device = device});
  const Tensor is_first = count_ == 0;
  const auto update = [&](const Tensor& own, const Tensor& source, bool averages) {
    const Tensor fresh = source.to(own.dtype());
    const Tensor next = averages ? where(is_first, fresh, lerp(own, fresh, 1 - options_.decay)) : fresh;
    own.copy_(skipped.defined() ? where(counts, next, own) : next);
  };
  for (const auto& [own, source] : parameters) update(own, source, true);
  for (const auto& [own, source] : buffers)
    update(own, source, options_.use_buffers && is_floating_point(own.dtype()));
  count_.add_(counts);
}

StateDict MovingAverage::state_dict() const {
  StateDict state{{kCountKey, count_}};
  for (const auto& [name, value] : averaged_->state_dict()) state[std::string(kModulePrefix) + name] = value;
  return state;
}

void MovingAverage::load_state_dict(const StateDict& state) {
  const char* op = "load_state_dict";
  check_names(op, state, state_dict());
  const int64_t count = load_integer(op, kCountKey, state.at(kCountKey));
  StateDict of_module;
  for (const auto& [name, value] : state) {
    if (name != kCountKey) of_module[name.substr(kModulePrefix.size())] = value;
  }
  averaged_->load_state_dict(of_module);
  count_.fill_(count);
}

}  // namespace lockstep::detail
