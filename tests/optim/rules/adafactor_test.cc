#include <algorithm>

#include "support/reference.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

using optim::Adafactor;
using optim::AdafactorOptions;
using optim::ParamGroup;

/// Its steps are the gradient's signs, for a gradient of equal sizes.
constexpr AdafactorOptions kPlain{.lr = 1, .scale_parameter = false, .relative_step = false};

void expect_transformers(const std::string& name, const AdafactorOptions& options, double gradient_scale = 1,
                         ParamGroup second = {}) {
  const StateDict file = load_safetensors(LOCKSTEP_TEST_DIR "/reference/adafactor.safetensors");
  for (const DType dtype : {F32, F64}) {
    SCOPED_TRACE(testing::Message() << name << " in " << dtype);
    const auto input = [&](const std::string& key) { return file.at(key).to(dtype).to(device()).clone(); };
    Tensors params;
    Tensors gradients;
    for (const auto& [i, weight] : section(file, "weight.")) {
      params.push_back(input("weight." + i).requires_grad_());
      gradients.push_back(input("gradients." + i) * gradient_scale);
    }
    second.params = {params.begin() + 3, params.end()};
    Adafactor optimizer({ParamGroup{.params = {params.begin(), params.begin() + 3}}, second}, options);
    for (int64_t step = 0; step < gradients[0].size(0); ++step) {
      for (size_t i = 0; i < params.size(); ++i)
        params[i].set_grad(i == 2 && step % 2 == 1 ? Tensor() : gradients[i][step]);
      optimizer.step();
    }
    const double limit = dtype == F64 ? 1e-13 : 1e-6;
    for (const auto& [i, weight] : section(file, name + ".weight."))
      EXPECT_TRUE(within(limit, params[std::stoi(i)], weight)) << "parameter " << i;
    const StateDict state = optimizer.state_dict();
    const StateDict moments = section(file, name + ".state.");
    for (const auto& [key, moment] : moments) {
      ASSERT_EQ(state.at(key).shape(), moment.shape()) << key;
      EXPECT_TRUE(within(10 * limit, state.at(key), moment)) << key;
    }
    EXPECT_EQ(std::ranges::count_if(
                  state, [](const auto& e) { return e.first.find("exp_avg") != std::string::npos; }),
              std::ssize(moments));
  }
}

TEST(Adafactor, MatchesTransformersWithARelativeStep) {
  expect_transformers("defaults", {});
  expect_transformers("warmup", {.warmup_init = true});
  expect_transformers("clipped", {.max_grad_norm = 12});
}

TEST(Adafactor, MatchesTransformersOnSmallGradientsAndWithWeightDecay) {
  expect_transformers("small_gradients", {}, 0x1p-50);
  expect_transformers("weight_decay", {.weight_decay = 0.5});
}

TEST(Adafactor, MatchesTransformersWithAGivenRate) {
  expect_transformers("unscaled", {.lr = 0.05, .scale_parameter = false, .relative_step = false});
  expect_transformers("groups", {.lr = 0.05, .relative_step = false}, 1, {.lr = 0.2, .weight_decay = 0.3});
  expect_transformers("options", {.lr = 0.05,
                                  .eps = {0.01, 1},
                                  .clip_threshold = 0.7,
                                  .decay_rate = -0.5,
                                  .beta1 = 0.8,
                                  .weight_decay = 0.1,
                                  .relative_step = false});
}

/// The rule in plain ops, in f64 on the CPU, with lr 0.5 and weight decay 0.1.
Tensor by_the_rule(Tensor w, const Tensors& gradients, double beta1) {
  const auto rms = [](In x) { return std::sqrt(square(x).mean().item()); };
  Tensor rows = tensor(0.0);
  Tensor columns = rows;
  Tensor momentum = rows;
  double t = 0;
  for (In g : gradients) {
    const double take = std::pow(++t, -0.8);
    const Tensor squares = square(g) + 1e-30;
    columns = (1 - take) * columns + take * (w.dim() < 2 ? squares : squares.mean(-2, true));
    Tensor update = g * rsqrt(columns);
    if (w.dim() >= 2) {
      rows = (1 - take) * rows + take * squares.mean(-1, true);
      update = update * rsqrt(rows / rows.mean(-2, true));
    }
    const double lr = 0.5 * rms(w);
    momentum = beta1 * momentum + (1 - beta1) * lr / std::max(1.0, rms(update)) * update;
    w = w - 0.1 * lr * w - momentum;
  }
  return w;
}

TEST(Adafactor, FollowsTheRuleAcrossTilesAndForAnyRank) {
  // Tiles have 128 rows and 512 columns, or as many small matrices as make 16,384 elements.
  const std::vector<Shape> shapes{{1030},       {129, 516},   {2, 130, 7},    {3, 9, 513},
                                  {18, 2, 516}, {1, 600},     {700, 1},       {37, 50, 3, 3},
                                  {5, 4, 1, 1}, {35, 12, 40}, {2, 1, 3, 2, 8}};
  for (const auto& [dtype, beta1] : {std::pair{F32, 0.0}, {F64, 0.5}}) {
    Tensors params;
    Tensors expected;
    std::vector<Tensors> gradients;
    const auto on_host = [](In x) { return x.detach().to(Device::cpu()).to(F64); };
    for (const Shape& shape : shapes) {
      const Tensor w = sample(shape, dtype);
      params.push_back((shape.numel() == 600 ? misaligned(w) : w).requires_grad_());
      gradients.push_back({sample(shape, dtype), sample(shape, dtype, -3, 3)});
      expected.push_back(
          by_the_rule(on_host(w), {on_host(gradients.back()[0]), on_host(gradients.back()[1])}, beta1));
    }
    Adafactor optimizer(params, {.lr = 0.5, .beta1 = beta1, .weight_decay = 0.1, .relative_step = false});
    for (const int step : {0, 1}) {
      for (size_t i = 0; i < params.size(); ++i) params[i].set_grad(gradients[i][step]);
      optimizer.step();
    }
    for (size_t i = 0; i < params.size(); ++i)
      EXPECT_TRUE(matches(params[i], expected[i], dtype == F64 ? 1e-12 : 2e-6))
          << shapes[i] << " in " << dtype;
  }
}

TEST(Adafactor, TheRelativeStepFallsAfterTenThousandSteps) {
  const Tensor w = leaf_with_grad({0}, {2}, F64);
  Adafactor optimizer({w}, {.scale_parameter = false});
  EXPECT_DOUBLE_EQ(optimizer.scheduled_lr(), 0.01);
  optimizer.step();
  StateDict state = optimizer.state_dict();
  state["0.step"] = state["applied_steps"] = tensor(39999);
  optimizer.load_state_dict(state);
  EXPECT_DOUBLE_EQ(optimizer.scheduled_lr(), 0.005);
  optimizer.step();
  EXPECT_TRUE(near(w, {-0.015}));
}

TEST(Adafactor, AScheduleMultipliesTheRelativeStep) {
  const Tensor w = leaf_with_grad({0}, {2}, F64);
  Adafactor optimizer({w}, {.scale_parameter = false, .schedule = {.warmup_steps = 4}});
  for (int step = 0; step < 3; ++step) optimizer.step();
  EXPECT_TRUE(near(w, {-0.01 * (0 + 0.25 + 0.5)}));
}

TEST(Adafactor, ASkipInAJointStepChangesNothing) {
  const Tensor w = sample({3, 4}, F32).requires_grad_();
  const Tensor other = leaf_with_grad({1}, {1});
  Adafactor optimizer({w}, {.beta1 = 0.9, .weight_decay = 0.1});
  optim::SGD sgd({other}, {.lr = 0.25});
  w.set_grad(sample({3, 4}, F32));
  EXPECT_FALSE(optim::step(sgd, optimizer).skipped.item<bool>());
  const Tensor before = w.detach().clone();
  StateDict state = optimizer.state_dict();

  other.set_grad(vec({kInf}));
  EXPECT_TRUE(optim::step(optimizer, sgd).skipped.item<bool>());
  other.set_grad(vec({1}));
  w.set_grad(full({3, 4}, kNan, on_device()));
  EXPECT_TRUE(optim::step(sgd, optimizer).skipped.item<bool>());

  EXPECT_TRUE(identical(w, before));
  EXPECT_TRUE(equals(other, {0.75}));
  state["skipped_steps"] = state["consecutive_skips"] = tensor(2, on_device(I64));
  EXPECT_TRUE(identical(optimizer.state_dict(), state));
}

TEST(Adafactor, SeesTheWeightedMeanOfItsGradients) {
  const Tensor w = leaf({1, 1});
  Adafactor optimizer({w}, kPlain);
  (w * vec({8, -4})).sum().backward({.weight = 1});
  (w * vec({0, 0})).sum().backward({.weight = 3});
  optimizer.step();
  EXPECT_TRUE(near(optimizer.state_dict().at("0.exp_avg_sq"), {4, 1}));
  optimizer.zero_grad();
  (w * kNan).sum().backward({.weight = 0});
  optimizer.step();
  EXPECT_TRUE(near(w, {0, 2}));
  EXPECT_EQ(optimizer.applied_steps(), 1);
}

TEST(Adafactor, WritesTheSixteenBitCopy) {
  for (const auto& [dtype, columns] : {std::pair{F16, 8}, {BF16, 515}}) {
    const Tensor w = sample({3, columns}, F32).requires_grad_();
    const Tensor x = sample({2, columns}, F32);
    Adafactor optimizer({w}, kPlain);
    const amp::Autocast autocast(dtype);
    linear(x, w).sum().backward();
    optimizer.step();
    EXPECT_TRUE(identical(linear(x, w), linear(x, w.detach().clone())));
  }
}

TEST(Adafactor, ExtremeFiniteGradientsLeaveEverythingFinite) {
  for (const auto& [dtype, huge] : {std::pair{F32, 1e30}, {F64, 1e200}}) {
    const Tensor w = ones({2, 2}, on_device(dtype)).requires_grad_();
    Adafactor optimizer({w}, {.eps = {0, 1e-3}});
    for (const double size : {0.0, 1e9, huge, 1.0}) {
      w.set_grad(vec({size, 0, 0, 0}, dtype).view({2, 2}));
      optimizer.step();
    }
    EXPECT_LT(w[0][0].item(), 1);
    EXPECT_GT(w[0][0].item(), 0.9);
    EXPECT_TRUE(equals(w.flatten().slice(0, 1), {1, 1, 1}));
    for (const auto& [key, value] : optimizer.state_dict())
      EXPECT_TRUE(isfinite(value).all().item<bool>()) << key;
  }
}

TEST(Adafactor, ResumesWithTheSameBits) {
  const Tensors start{sample({130, 6}, F32), sample({5}, F32), sample({0, 3}, F32), sample({2, 2}, F32)};
  const auto make = [](const Tensors& values) {
    Tensors params;
    for (In value : values) params.push_back(value.detach().clone().requires_grad_());
    return params;
  };
  const auto step = [](Adafactor& optimizer, const Tensors& params) {
    for (size_t i = 0; i < 3; ++i) params[i].set_grad(sin(5 * params[i].detach()));
    optimizer.step();
  };
  const Tensors params = make(start);
  Adafactor unbroken(params, {.beta1 = 0.9});
  step(unbroken, params);
  const Tensors copies = make(params);
  Adafactor resumed(copies, {.beta1 = 0.9});
  resumed.load_state_dict(unbroken.state_dict());
  step(unbroken, params);
  step(resumed, copies);
  for (size_t i = 0; i < params.size(); ++i) EXPECT_TRUE(identical(copies[i], params[i]));
  EXPECT_TRUE(identical(resumed.state_dict(), unbroken.state_dict()));
  EXPECT_TRUE(identical(params[3], start[3]));
}

TEST(Adafactor, RefusesTheStateOfAnotherKind) {
  const Tensor w = sample({2, 3}, F32).requires_grad_();
  w.set_grad(w.detach());
  Adafactor relative({w});
  Adafactor given({w}, kPlain);
  optim::Adam adam({w});
  adam.step();
  relative.step();
  EXPECT_TRUE(throws([&] { given.load_state_dict(adam.state_dict()); }, {"0.exp_avg_sq_col", "missing"}));
  EXPECT_TRUE(throws([&] { given.load_state_dict(relative.state_dict()); }, {"lr", "missing"}));
  EXPECT_TRUE(throws([&] { relative.load_state_dict(given.state_dict()); }, {"lr"}));
  EXPECT_EQ(relative.applied_steps(), 1);
}

TEST(Adafactor, TheNumberOfThreadsChangesNoBit) {
  if (!device().is_cpu()) GTEST_SKIP() << "only CPU kernels have threads";
  const int threads = get_num_threads();
  const Tensor start = sample({300, 700}, F32);
  Tensors results;
  for (const int count : {1, 3}) {
    set_num_threads(count);
    results.push_back(start.clone().requires_grad_());
    results.back().set_grad(start);
    Adafactor({results.back()}).step();
  }
  set_num_threads(threads);
  EXPECT_TRUE(identical(results[0], results[1]));
}

TEST(Adafactor, NeedsLittleMemoryBesideTheParameter) {
  const Tensor w = ones({384, 512}, on_device()).requires_grad_();
  w.set_grad(w.detach());
  Adafactor optimizer({w});
  reset_peak_memory_stats(device());
  const int64_t before = memory_stats(device()).live_bytes;
  optimizer.step();
  EXPECT_LT(memory_stats(device()).peak_bytes - before, w.numel() * 4 / 30);
  EXPECT_TRUE(near(w[383], Values(512, 0.99)));
}

TEST(Adafactor, OnlyAGivenRateCanBeSet) {
  const Tensor w = leaf_with_grad({0}, {3});
  Adafactor relative({w});
  EXPECT_TRUE(throws([&] { relative.set_lr(0.1); }, {"^set_lr", "relative_step"}));
  EXPECT_EQ(relative.lr(), 0.01);
  Adafactor given({w}, kPlain);
  given.set_lr(0.25);
  given.step();
  EXPECT_TRUE(near(w, {-0.25}));
}

TEST(Adafactor, RefusesBadOptions) {
  const Tensor w = leaf({1});
  const auto refuses = [&](const AdafactorOptions& options, const std::string& part, ParamGroup group = {}) {
    group.params = {w};
    return throws([&] { Adafactor(std::vector{group}, options); }, {"^Adafactor", part});
  };
  EXPECT_TRUE(refuses({.lr = 0.1}, "relative_step = false"));
  EXPECT_TRUE(refuses({}, "relative_step = false", {.lr = 0.1}));
  EXPECT_TRUE(refuses({.relative_step = false}, "needs an lr"));
  EXPECT_TRUE(refuses({.lr = 0.1, .relative_step = false, .warmup_init = true}, "warmup_init"));
  EXPECT_TRUE(refuses({.lr = kNan, .relative_step = false}, "lr"));
  EXPECT_TRUE(refuses({.eps = {-1, 0}}, "eps[0]"));
  EXPECT_TRUE(refuses({.eps = {0, kInf}}, "eps[1]"));
  EXPECT_TRUE(refuses({.clip_threshold = 0}, "clip_threshold"));
  EXPECT_TRUE(refuses({.decay_rate = 0.8}, "decay_rate"));
  EXPECT_TRUE(refuses({.beta1 = 1}, "beta1"));
  EXPECT_TRUE(refuses({.weight_decay = -1}, "weight_decay"));
  EXPECT_TRUE(refuses({}, "only lr and weight_decay", {.momentum = 0.9}));
  const Adafactor by_group(std::vector{ParamGroup{.params = {w}, .lr = 0.3}}, {.relative_step = false});
  EXPECT_EQ(by_group.lr(), 0.3);
}

}  // namespace
}  // namespace lockstep::test
