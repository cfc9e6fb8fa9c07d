#include <cmath>
#include <numeric>
#include <random>

#include <lockstep/core/capture/captured_step.h>
#include <lockstep/core/ops/in_place.h>
#include <lockstep/core/ops/loading.h>
#include <lockstep/core/ops/random.h>
#include <lockstep/core/random.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/for_each.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/core/tensor/memory_format.h>
#include <lockstep/core/tensor/op_observer.h>
#include <lockstep/kernels/calls/dropout.h>
#include <lockstep/kernels/calls/random.h>

namespace lockstep {

using namespace detail;
using kernels::RandomFill;
using kernels::RandomState;

/// One position serves all devices, so a program draws the same numbers wherever each tensor lives. The
/// counter follows the draws from device to device; the host counts along, so it never has to read it.
struct detail::GeneratorImpl {
  explicit GeneratorImpl(uint64_t seed) : position{.seed = seed} {}

  RandomState position;
  kernels::Buffer on_device;
  uint64_t made_in = step_in_capture != nullptr ? step_in_capture->id() : 0;
  HookOwner hook_owner;
};

namespace {

/// A graph keeps its own counter for each generator, and advances it. The host writes it only when something
/// else has moved the generator. One that the captured function makes starts afresh in each replay.
class GeneratorHook final : public ReplayHook {
 public:
  /// A new generator starts at `source`, if there is one.
  static GeneratorHook& of(GeneratorImpl& generator, RandomState* source = nullptr) {
    return step_in_capture->hook<GeneratorHook>(generator.hook_owner, generator, source);
  }

  GeneratorHook(GeneratorImpl& generator, RandomState* source)
      : generator_(generator), device_(step_in_capture->capture().device()), expected_(generator.position) {
    if (generator.made_in != step_in_capture->id()) {
      state_ = static_cast<RandomState*>(step_in_capture->capture().constant(&expected_, sizeof expected_));
      return;
    }
    fresh_ = allocate("Generator", 2, DType::I64, device_);
    state_ = data<RandomState>(fresh_);
    if (source != nullptr) {
      copy_into(fresh_, borrow(source, 2, DType::I64, device_));
    } else {
      kernels::runtime(device_).write(state_, &expected_, sizeof expected_);
    }
  }

  RandomState* state() const { return state_; }

  void finish() override { draws_ = generator_.position.draws - expected_.draws; }
  void undo() override { generator_.position = expected_; }

  void before_replay() override {
    const RandomState& position = generator_.position;
    if (fresh_.defined() || (position.seed == expected_.seed && position.draws == expected_.draws)) return;
    kernels::runtime(device_).write(state_, &position, sizeof position);
    expected_ = position;
  }

  void after_replay() override {
    if (!fresh_.defined()) generator_.position.draws += draws_;
  }

  void after_launch() override {
    expected_ = generator_.position;
    generator_.on_device = {};
  }

 private:
  GeneratorImpl& generator_;
  Device device_;
  RandomState expected_;  ///< what `state_` will hold when the next launch begins
  Tensor fresh_;
  RandomState* state_ = nullptr;
  uint64_t draws_ = 0;
};

}  // namespace

std::shared_ptr<GeneratorImpl>& detail::current_generator() {
  thread_local auto generator = [] {
    std::random_device entropy;
    return std::make_shared<GeneratorImpl>(uint64_t{entropy()} << 32 | entropy());
  }();
  return generator;
}

std::shared_ptr<GeneratorImpl> detail::duplicate(GeneratorImpl& generator) {
  auto copy = std::make_shared<GeneratorImpl>(generator.position.seed);
  copy->position = generator.position;
  if (step_in_capture != nullptr) GeneratorHook::of(*copy, GeneratorHook::of(generator).state());
  return copy;
}

namespace {

RandomState* state_on(const char* op, Device device) {
  GeneratorImpl& generator = *current_generator();
  if (step_in_capture != nullptr) {
    if (device != step_in_capture->capture().device()) {
      fail(op, ": a draw on ", device, " cannot be captured in a CudaGraph for ",
           step_in_capture->capture().device(), ", whose replays would repeat it; draw on that device");
    }
    return GeneratorHook::of(generator).state();
  }
  if (generator.on_device.reserve(device, sizeof(RandomState))) {
    kernels::runtime(device).write(generator.on_device.data(), &generator.position, sizeof(RandomState));
  }
  return generator.on_device.data<RandomState>();
}

void advance(const char* op, Device device, const kernels::RandomAdvance& step) {
  for_each(op, device, 1, step);
  ++current_generator()->position.draws;
}

Tensor draw(const char* op, RandomFill fill, const Shape& shape, DType dtype, Device device) {
  Tensor out = allocate(op, shape, dtype, device);
  RandomState* state = state_on(op, device);
  fill.state = state;
  fill.out = data(out);
  fill.dtype = dtype;
  fill.numel = out.numel();
  for_each(op, device, kernels::ceil_div(fill.numel, fill.per_item()), fill);
  advance(op, device, {state});
  return out;
}

Tensor draw_real(const char* op, RandomFill::Distribution distribution, const Shape& shape,
                 const TensorOptions& options) {
  const DType dtype = options.dtype.value_or(DType::F32);
  if (!is_floating_point(dtype)) fail(op, ": needs a floating-point dtype, got ", dtype, "; see randint");
  return draw(op, {.distribution = distribution}, shape, dtype, options.device)
      .requires_grad_(options.requires_grad);
}

/// The least and the greatest value of `dtype` in [from, to). The greatest is also below `to` as the dtype
/// rounds it, which is what `x < to` compares with, unless that would leave no value.
std::pair<double, double> values_within(const char* op, double from, double to, DType dtype) {
  const auto next_below = [dtype](double x) {
    // Away from 0, the spacing is that below the next value, which may be twice that below x.
    return x - spacing_below(dtype, x > 0 ? x : x == 0 ? 0 : std::nextafter(-x, INFINITY));
  };
  double least = rounded_to(dtype, from);
  if (from == to) return {least, least};
  if (least < from) least = -next_below(-least);
  if (least >= to) fail(op, ": ", dtype, " has no value from ", exactly(from), " to below ", exactly(to));
  return {least, std::max(least, next_below(rounded_to(dtype, to)))};
}

/// Dropout is linear and diagonal, so each of its derivatives is the same op with the same draw.
Tensor dropped(const Tensor& input, const Tensor& taken, double p) {
  const Tensor x = input.contiguous();
  const Tensor y = allocate("dropout", x.shape(), x.dtype(), x.device());
  if (x.numel() > 0) {
    kernels::dispatch("dropout", x.device(),
                      kernels::Dropout{.dtype = x.dtype(),
                                       .numel = x.numel(),
                                       .mask = {data<RandomState>(taken), p},
                                       .x = data(x),
                                       .y = data(y)});
  }
  return record("dropout", y, {x}, {taken},
                [p](GradContext& ctx) { ctx.give(0, dropped(ctx.grad(), ctx.saved(0), p)); });
}

}  // namespace

Tensor detail::take_draw(const char* op, Device device) {
  Tensor taken = allocate(op, sizeof(RandomState), DType::U8, device);
  advance(op, device, {state_on(op, device), data<RandomState>(taken)});
  return taken;
}

Generator::Generator(uint64_t seed) : impl_(std::make_shared<GeneratorImpl>(seed)) {}
Generator default_generator() { return Generator(current_generator()); }

StateDict Generator::state_dict() const {
  kernels::refuse_in_capture("Generator::state_dict");
  const auto bits = [](uint64_t value) { return tensor(static_cast<int64_t>(value)); };
  return {{"seed", bits(impl_->position.seed)}, {"draws", bits(impl_->position.draws)}};
}

void Generator::load_state_dict(const StateDict& state) {
  const char* op = "load_state_dict";
  kernels::refuse_in_capture(op);
  check_names(op, state, state_dict());
  const auto bits = [&](const char* key) {
    return static_cast<uint64_t>(load_integer(op, key, state.at(key)));
  };
  GeneratorImpl restored(bits("seed"));
  restored.position.draws = bits("draws");
  *impl_ = std::move(restored);
}

GeneratorGuard::GeneratorGuard(const Generator& generator)
    : previous_(std::exchange(current_generator(), current_observer != nullptr
                                                       ? current_observer->generator_for(generator.impl_)
                                                       : generator.impl_)) {}
GeneratorGuard::~GeneratorGuard() { current_generator() = std::move(previous_); }

void manual_seed(uint64_t seed) {
  kernels::refuse_in_capture("manual_seed");
  *current_generator() = GeneratorImpl(seed);
}

Tensor rand(const Shape& shape, const TensorOptions& options) {
  return draw_real("rand", RandomFill::Distribution::Uniform, shape, options);
}
Tensor randn(const Shape& shape, const TensorOptions& options) {
  return draw_real("randn", RandomFill::Distribution::Normal, shape, options);
}
Tensor rand_like(const Tensor& other) {
  return rand(other.shape(), {.dtype = other.dtype(), .device = other.device()}).to(format_of(other));
}
Tensor randn_like(const Tensor& other) {
  return randn(other.shape(), {.dtype = other.dtype(), .device = other.device()}).to(format_of(other));
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, const TensorOptions& options) {
  if (low >= high) fail("randint: low must be below high, got ", low, " and ", high);
  const DType dtype = options.dtype.value_or(DType::I64);
  check_holds_integers("randint", low, high - 1, dtype);
  check_can_require_grad("randint", options.requires_grad, dtype);
  const RandomFill fill{.distribution = RandomFill::Distribution::Integer,
                        .low = low,
                        .range = static_cast<uint64_t>(high) - static_cast<uint64_t>(low)};
  return draw("randint", fill, shape, dtype, options.device).requires_grad_(options.requires_grad);
}

Tensor randperm(int64_t n, const TensorOptions& options) {
  kernels::refuse_in_capture("randperm");
  if (n < 0) fail("randperm: n cannot be negative, got ", n);
  const DType dtype = options.dtype.value_or(DType::I64);
  if (n > 0) check_holds_integers("randperm", 0, n - 1, dtype);
  check_can_require_grad("randperm", options.requires_grad, dtype);
  const Tensor drawn = randint(0, INT64_MAX, n);
  const Tensor result = allocate("randperm", n, DType::I64, Device::cpu());
  const int64_t* picks = data<int64_t>(drawn);
  auto* order = data<int64_t>(result);
  std::iota(order, order + n, 0);
  for (int64_t i = n - 1; i > 0; --i) std::swap(order[i], order[picks[i] % (i + 1)]);
  return result.to(dtype).to(options.device).requires_grad_(options.requires_grad);
}

Tensor Tensor::uniform_(double from, double to) const {
  const char* op = "uniform_";
  if (!(from <= to) || !std::isfinite(to - from))
    fail(op, ": needs finite bounds in order, got ", from, " and ", to);
  check_floating(op, *this);
  for (const double bound : {from, to}) check_fits(op, bound, dtype());
  const auto [least, greatest] = values_within(op, from, to, dtype());
  begin_write(op, *this, {});
  const Tensor values = draw(op, {.distribution = RandomFill::Distribution::Uniform}, shape(),
                             kernels::compute_dtype(dtype()), device());
  map_into<formula::MulAdd>(op, values, {values, to - from, from}, dtype());
  map_into<formula::Clamp>(op, *this, {values, least, greatest},
                           dtype());  // rounding may have reached a bound
  return *this;
}

Tensor Tensor::normal_(double mean, double std) const {
  const char* op = "normal_";
  if (!(std >= 0) || !std::isfinite(mean + std))
    fail(op, ": needs a finite mean and a std of 0 or more, got ", mean, " and ", std);
  check_floating(op, *this);
  // Box-Muller reaches sqrt(-2 ln u) deviations, and the least u is 2^-24, or 2^-53 in f64.
  const double reach = dtype() == DType::F64 ? 8.6 : 5.8;
  if (std::abs(mean) + reach * std > largest_finite(dtype()))
    fail(op, ": draws with a mean of ", mean, " and a std of ", std, " do not all fit into ", dtype());
  begin_write(op, *this, {});
  const Tensor values = draw(op, {.distribution = RandomFill::Distribution::Normal}, shape(),
                             kernels::compute_dtype(dtype()), device());
  map_into<formula::MulAdd>(op, *this, {values, std, mean}, dtype());
  return *this;
}

Tensor dropout(const Tensor& x, double p, bool training) {
  check_probability("dropout", "p", p);
  if (!training || p == 0) return x;
  check_floating("dropout", x);
  // The mask follows the indices and not the memory, so that a seed gives the same one in both formats.
  return dropped(x, take_draw("dropout", x.device()), p).to(format_of(x));
}

}  // namespace lockstep
