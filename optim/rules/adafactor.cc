// Adafactor keeps, for a matrix, only the row and column means of the squared gradient. Its update needs sums
// over the whole tensor, so it has kernels of its own (kernels/calls/adafactor.h), which walk a second table.

#include <algorithm>

#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/calls/adafactor.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/optim/adafactor.h>
#include <lockstep/optim/step/optimizer_impl.h>

namespace lockstep::optim {
namespace {

using namespace detail;
using kernels::AdafactorSettings;
using kernels::Hyperparameters;
using Rate = AdafactorSettings::Rate;

Hyperparameters defaults_of(const std::vector<ParamGroup>& groups, const AdafactorOptions& o) {
  for (const ParamGroup& group : groups) {
    if ((group.lr || o.lr) && o.relative_step)
      fail("Adafactor: lr cannot be combined with relative_step; set .relative_step = false to use it");
    if (!group.lr && !o.lr && !o.relative_step)
      fail("Adafactor: without relative_step it needs an lr, for every group");
  }
  if (o.warmup_init && !o.relative_step)
    fail("Adafactor: warmup_init needs relative_step; to warm up an lr, use a schedule");
  return {.rule = kernels::RuleKind::Adafactor,
          .lr = o.relative_step ? AdafactorSettings::kLargestRelativeStep : o.lr.value_or(0),
          .weight_decay = o.weight_decay,
          .adafactor = {.beta1 = o.beta1,
                        .decay_rate = o.decay_rate,
                        .least_square = o.eps[0],
                        .least_scale = o.eps[1],
                        .clip_threshold = o.clip_threshold,
                        .scale_parameter = o.scale_parameter ? 1 : 0,
                        .rate = o.warmup_init     ? Rate::RelativeWithWarmup
                                : o.relative_step ? Rate::Relative
                                                  : Rate::Given}};
}

class AdafactorRule final : public Rule {
 public:
  using Rule::Rule;

  void resolve(const ParamGroup& group, Hyperparameters& settings) const override {
    if (group.betas || group.eps || group.momentum)
      fail(name, ": a group sets betas, eps or momentum; here it can set only lr and weight_decay");
    const AdafactorSettings& own = settings.adafactor;
    check_setting(name, "beta1", own.beta1, 1);
    check_setting(name, "eps[0]", own.least_square);
    check_setting(name, "eps[1]", own.least_scale);
    if (!(own.decay_rate <= 0) || std::isinf(own.decay_rate))
      fail(name, ": decay_rate must be finite and at most 0, such as -0.8, got ", own.decay_rate);
    if (!(own.clip_threshold > 0)) fail(name, ": clip_threshold must be positive, got ", own.clip_threshold);
  }

  std::vector<double> own_settings(const Hyperparameters& settings) const override {
    const auto& [beta1, decay_rate, least_square, least_scale, clip, scales, rate] = settings.adafactor;
    return {beta1,
            decay_rate,
            least_square,
            least_scale,
            clip,
            static_cast<double>(scales),
            static_cast<double>(rate)};
  }

  std::vector<ParameterState> state_for(const Shape& parameter,
                                        const Hyperparameters& settings) const override {
    std::vector<ParameterState> state;
    if (settings.adafactor.beta1 != 0) state.push_back({"exp_avg", parameter});
    const int rows = parameter.size() - 2;
    if (rows < 0) {
      state.push_back({"exp_avg_sq", parameter});
    } else {
      state.push_back({"exp_avg_sq_col", join(part(parameter, 0, rows), {parameter[rows + 1]})});
      state.push_back({"exp_avg_sq_row", part(parameter, 0, rows + 1)});
    }
    return state;
  }

  const char* why_lr_is_fixed() const override {
    if (defaults.adafactor.rate == Rate::Given) return nullptr;
    return "under relative_step, Adafactor derives its learning rate from the step count; make it with "
           "{.lr = ..., .relative_step = false} to set the rate yourself";
  }

  bool is_elementwise() const override { return false; }

  void prepare(Device device, std::span<OptimizedParameter* const> parameters,
               std::span<kernels::Slot> slots) override {
    rows_.clear();
    tiles_ = scratch_size_ = 0;
    for (size_t i = 0; i < slots.size(); ++i) {
      if (slots[i].numel == 0) {
        rows_.push_back({.first_tile = tiles_});
        continue;
      }
      auto state = parameters[i]->state.begin();  // in the order of `state_for`
      if (defaults.adafactor.beta1 != 0) slots[i].first_moment = data(state++->value);
      slots[i].second_moment = data(state++->value);
      add_row(parameters[i]->leaf->shape, state != parameters[i]->state.end() ? state->value : Tensor());
    }
    scratch_.reserve(device, scratch_size_ * sizeof(double));
    tile_sums_.reserve(device, tiles_ * sizeof(kernels::TileSums));
    rows_on_device_ = table_.assign(device, rows_);
  }

  void apply(Device device, const kernels::Participant& step) const override {
    kernels::dispatch("step", device,
                      kernels::ApplyAdafactor{.slots = step.table.slots,
                                              .factored = rows_on_device_,
                                              .size = step.table.size,
                                              .tiles = tiles_,
                                              .groups = step.groups,
                                              .coefficients = step.coefficients,
                                              .scratch = scratch_.data<double>(),
                                              .tile_sums = tile_sums_.data<kernels::TileSums>()});
  }

 private:
  /// Cuts a parameter into tiles, and finds room for their partial sums. Below two dimensions it has no
  /// `row_moment`.
  void add_row(const Shape& shape, const Tensor& row_moment) {
    kernels::FactoredSlot f{.row_moment = data(row_moment)};
    const bool factored = row_moment.defined();
    f.rows = factored ? shape[shape.size() - 2] : 1;
    f.columns = factored ? shape[shape.size() - 1] : shape.numel();
    f.matrices = shape.numel() / (f.rows * f.columns);

    f.row_tiles = kernels::ceil_div(f.rows, kernels::kTileRows);
    f.column_tiles = kernels::ceil_div(f.columns, kernels::kTileColumns);
    const int64_t area = f.rows * std::min(f.columns, kernels::kTileColumns);
    f.matrices_per_tile = f.row_tiles == 1 ? kernels::ceil_div(kernels::kChunk, area) : 1;
    f.tiles = kernels::ceil_div(f.matrices, f.matrices_per_tile) * f.row_tiles * f.column_tiles;
    f.first_tile = std::exchange(tiles_, tiles_ + f.tiles);

    const auto reserve = [&](bool needed, int64_t per_matrix) {
      return std::exchange(scratch_size_, scratch_size_ + (needed ? f.matrices * per_matrix : 0));
    };
    f.row_parts = reserve(factored && f.column_tiles > 1, f.rows * f.column_tiles);
    f.column_parts = reserve(f.row_tiles > 1, f.row_tiles * f.columns);
    f.row_means = reserve(f.rows > kernels::kFewRows, 1);
    rows_.push_back(f);
  }

  std::vector<kernels::FactoredSlot> rows_;  ///< of the second table, one for each slot
  int64_t tiles_ = 0;
  int64_t scratch_size_ = 0;
  kernels::DeviceTable table_;
  const kernels::FactoredSlot* rows_on_device_ = nullptr;
  kernels::Buffer scratch_;
  kernels::Buffer tile_sums_;
};

}  // namespace

Adafactor::Adafactor(const std::vector<Tensor>& params, const AdafactorOptions& options)
    : Adafactor(std::vector{ParamGroup{.params = params}}, options) {}
Adafactor::Adafactor(const std::vector<ParamGroup>& groups, const AdafactorOptions& options)
    : Optimizer(make_optimizer(std::make_unique<AdafactorRule>("Adafactor", defaults_of(groups, options)),
                               groups, options)) {}

}  // namespace lockstep::optim
