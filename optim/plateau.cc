#include <algorithm>
#include <cmath>

#include <lockstep/core/creation.h>
#include <lockstep/core/ops/loading.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/optim/plateau.h>
#include <lockstep/optim/step/optimizer_impl.h>

namespace lockstep::optim {
namespace {

using detail::exactly;
using detail::fail;

constexpr const char* kName = "ReduceLROnPlateau";
constexpr double kInfinity = std::numeric_limits<double>::infinity();

void check_not_negative(const char* what, double value) {
  if (!(value >= 0 && value < kInfinity))
    fail(kName, ": ", what, " must be finite and not negative, got ", value);
}

std::string describe(const ReduceLROnPlateauOptions& options) {
  std::string text = detail::concat("mode ", options.mode == PlateauMode::Min ? "min" : "max", ", factor ",
                                    exactly(options.factor), ", patience ", options.patience,
                                    options.threshold_mode == ThresholdMode::Rel ? ", rel" : ", abs",
                                    " threshold ", exactly(options.threshold), ", cooldown ",
                                    options.cooldown, ", eps ", exactly(options.eps), ", min_lr");
  for (const double floor : options.min_lr) text += " " + exactly(floor);
  return text;
}

/// Over some ranks.
struct MeanMetric {
  double mean;
  double given;  ///< how many of them gave a metric
};

/// A running mean, so that equal metrics give exactly that value.
std::string merge_means(const std::string& lower, const std::string& higher) {
  const auto a = detail::from_payload<MeanMetric>(lower);
  const auto b = detail::from_payload<MeanMetric>(higher);
  if (a.given == 0 || b.given == 0) return a.given == 0 ? higher : lower;
  const double given = a.given + b.given;
  const double mean =
      std::isfinite(a.mean) ? a.mean + (b.mean - a.mean) / (given / b.given) : a.mean + b.mean;
  return detail::to_payload(MeanMetric{mean, given});
}

}  // namespace

ReduceLROnPlateau::ReduceLROnPlateau(Optimizer& optimizer, const ReduceLROnPlateauOptions& options)
    : optimizer_(&optimizer),
      options_(options),
      best_(options.mode == PlateauMode::Min ? kInfinity : -kInfinity) {
  if (!(options.factor >= 0 && options.factor < 1))
    fail(kName, ": factor must be at least 0 and below 1, got ", options.factor);
  check_not_negative("patience", static_cast<double>(options.patience));
  check_not_negative("threshold", options.threshold);
  check_not_negative("cooldown", static_cast<double>(options.cooldown));
  check_not_negative("eps", options.eps);
  for (const double floor : options.min_lr) check_not_negative("min_lr", floor);
  const size_t groups = detail::impl_of(optimizer).group_count();
  if (options.min_lr.size() == 1) options_.min_lr.resize(groups, options.min_lr.front());
  if (options_.min_lr.size() != groups) {
    fail(kName, ": min_lr has ", options.min_lr.size(), " values; give one, or one for each of the ", groups,
         " parameter groups");
  }
}

double ReduceLROnPlateau::agree_on(std::optional<double> metric) const {
  detail::Reducer* reducer = detail::reducer_of(kName, detail::impl_of(*optimizer_).leaves());
  MeanMetric all = {metric.value_or(0), metric ? 1.0 : 0.0};
  if (reducer != nullptr) {
    const std::string action =
        detail::concat(kName, "::step (best ", exactly(best_), ", bad epochs ", bad_epochs_,
                       ", cooldown left ", cooldown_left_, ", ", describe(options_), ")");
    all = detail::from_payload<MeanMetric>(
        reducer->agree(action, detail::to_payload(all), merge_means).front().payload);
  }
  const auto [mean, given] = all;
  if (given == 0 && reducer != nullptr) fail(kName, ": no rank passed a metric to step(); at least one must");
  if (given == 0) {
    fail(kName, ": step() needs a metric; only under DataParallel can a rank pass none and use the others'");
  }
  return mean;
}

bool ReduceLROnPlateau::improves(double metric) const {
  const bool relative = options_.threshold_mode == ThresholdMode::Rel && std::isfinite(best_);
  const double margin = relative ? options_.threshold * std::abs(best_) : options_.threshold;
  return options_.mode == PlateauMode::Min ? metric < best_ - margin : metric > best_ + margin;
}

bool ReduceLROnPlateau::cut_rates() {
  bool cut = false;
  for (size_t group = 0; group < options_.min_lr.size(); ++group) {
    const double before = optimizer_->lr(group);
    const double after = std::max(before * options_.factor, options_.min_lr[group]);
    if (before - after <= options_.eps) continue;
    optimizer_->set_lr(after, group);
    cut = true;
  }
  return cut;
}

bool ReduceLROnPlateau::step(std::optional<double> metric) {
  const double value = agree_on(metric);
  const bool is_best = improves(value);
  const int64_t bad_epochs = is_best || cooldown_left_ > 0 ? 0 : bad_epochs_ + 1;
  const bool is_due = bad_epochs > options_.patience;
  const bool cut = is_due && cut_rates();  // first, since the optimizer may refuse
  if (is_best) best_ = value;
  bad_epochs_ = is_due ? 0 : bad_epochs;
  cooldown_left_ = is_due ? options_.cooldown : std::max<int64_t>(cooldown_left_ - 1, 0);
  return cut;
}

StateDict ReduceLROnPlateau::state_dict() const {
  return {{"best", tensor(best_, {.dtype = DType::F64})},
          {"num_bad_epochs", tensor(bad_epochs_)},
          {"cooldown_counter", tensor(cooldown_left_)}};
}

void ReduceLROnPlateau::load_state_dict(const StateDict& state) {
  const char* op = "load_state_dict";
  detail::check_names(op, state, state_dict());
  detail::check_loadable(op, "best", state.at("best"), {}, DType::F64);
  const double best = state.at("best").item();
  const auto bad_epochs = detail::load_integer(op, "num_bad_epochs", state.at("num_bad_epochs"));
  const auto cooldown_left = detail::load_integer(op, "cooldown_counter", state.at("cooldown_counter"));
  if (std::isnan(best) || bad_epochs < 0 || cooldown_left < 0) {
    fail(op, ": a plateau's best must be a number and its counts not negative, got ", best, ", ", bad_epochs,
         " and ", cooldown_left);
  }
  best_ = best;
  bad_epochs_ = bad_epochs;
  cooldown_left_ = cooldown_left;
}

}  // namespace lockstep::optim
