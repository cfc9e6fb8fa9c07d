// Optimizers in ordinary ops: what the transaction gives them, and the two that are shipped.

#include <csignal>

#include "dist/replicas/replicas.h"
#include "optim/lion.h"
#include "support/reference.h"

namespace lockstep::test {
namespace {

/// Notes what it is given, and adds its step number to the parameter.
class Probe : public optim::Optimizer {
 public:
  Probe(const std::vector<optim::ParamGroup>& groups, const optim::OptimizerOptions& options,
        const std::vector<std::string>& state = {"sum"})
      : Optimizer("Probe", state, groups, options) {}

  mutable std::vector<optim::ParamUpdate> seen;
  size_t throws_at = SIZE_MAX;

 private:
  void update(const optim::ParamUpdate& step) const override {
    step.param.add_(step.step);
    step.state.at("sum").add_(step.grad);
    if (seen.size() == throws_at) throw Error("the rule is broken");
    seen.push_back(step);
  }
};

TEST(OwnOptimizer, GetsTheClippedTrueGradientAndItsGroupsSettings) {
  const Tensor a = leaf({0});
  const Tensor b = leaf({0});
  Probe made({{.params = {a}}, {.params = {b}, .lr = 4, .momentum = 0.5}},
             {.lr = 2,
              .max_grad_norm = 2.5,
              .schedule = {.decay = optim::Decay::Step, .step_size = 1, .gamma = 0.5}});
  Probe probe = std::move(made);
  amp::GradScaler scaler({.init_scale = 8});
  for (int i = 0; i < 2; ++i) {
    probe.zero_grad();
    scaler.backward((3 * a + 4 * b).sum(), {.weight = 7});
    scaler.step(probe);
  }
  ASSERT_EQ(probe.seen.size(), 4);
  const optim::ParamUpdate& last = probe.seen.back();
  EXPECT_TRUE(near(last.grad, {2}) && equals(last.lr, {2}) && equals(last.step, {2}) &&
              near(last.state.at("sum"), {4}));
  EXPECT_EQ(last.momentum, 0.5);
  EXPECT_EQ(probe.seen.front().momentum, 0);
  EXPECT_TRUE(equals(cat({a, b}), {3, 3}));
}

TEST(OwnOptimizer, ASkippedStepOrOneThatThrowsChangesNothing) {
  const Tensors params{leaf({1}), leaf({2}), leaf({3})};
  Probe probe({{.params = {params[0], params[1]}}}, {});
  optim::SGD other({params[2]}, {.lr = 1});
  amp::GradScaler scaler({.init_scale = 8, .growth_interval = 1});
  const auto step = [&](double slope) {
    for (In parameter : params) parameter.set_grad({});
    scaler.backward((cat(params) * vec({1, 1, slope})).sum());
    return optim::step(other, probe).skipped.item<bool>();
  };
  EXPECT_FALSE(step(1));
  const StateDict before = probe.state_dict();
  probe.throws_at = probe.seen.size() + 1;
  EXPECT_TRUE(throws([&] { step(1); }, {"the rule is broken"}));
  EXPECT_TRUE(identical(probe.state_dict(), before));
  EXPECT_EQ(other.applied_steps(), 1);
  EXPECT_EQ(scaler.get_scale(), 16);
  probe.throws_at = SIZE_MAX;
  EXPECT_TRUE(step(kInf));
  EXPECT_EQ(scaler.get_scale(), 8);
  EXPECT_TRUE(equals(cat(params), {2, 3, 2}));
  EXPECT_TRUE(identical(probe.state_dict().at("1.sum"), before.at("1.sum")));
}

TEST(OwnOptimizer, RefusesReservedNamesAndBadSettings) {
  const std::vector<optim::ParamGroup> groups{{.params = {leaf({1})}}};
  for (const char* name : {"step", "a.b", ""})
    EXPECT_TRUE(throws([&] { Probe(groups, {}, {name}); }, {"^Probe", "state"}));
  EXPECT_TRUE(throws([&] { Probe(groups, {.betas = {0.9, 1}}); }, {"^Probe", "betas"}));
  EXPECT_TRUE(throws([&] { optim::Muon{groups}; }, {"^Muon", "[1]", "AdamW"}));
  EXPECT_TRUE(throws([&] { optim::RMSprop(groups, {.alpha = -1}); }, {"^RMSprop", "alpha"}));
}

TEST(OwnOptimizer, LionReplaysWithTheBitsOfEagerStepsAndAnAverage) {
  const auto train = [](bool captured) {
    nn::Sequential net = small_net(0, true);
    optim::AveragedModel average(small_net(1, true), {.decay = 0.5});
    Lion lion(
        net.parameters(),
        {.lr = 0.01, .weight_decay = 0.1, .schedule = {.decay = optim::Decay::OneCycle, .total_steps = 10}});
    amp::GradScaler scaler({.init_scale = 16});
    const CudaGraph::Function step = [&](const Tensors& inputs) {
      const amp::Autocast autocast(F16);
      scaler.backward(square(net(inputs[0]) - 1).mean() * inputs[1]);
      average.update_parameters(net, scaler.step(lion).skipped);
      lion.zero_grad();
      return Tensors{};
    };
    CudaGraph graph(device(), step);
    for (int i = 0; i < 8; ++i) {
      const Tensors inputs{sin(counting({4, 4}) * (i + 1)), full({}, i == 5 ? 1e9 : 1, on_device())};
      captured ? graph(inputs) : step(inputs);
    }
    EXPECT_EQ(lion.skipped_steps(), 1);
    EXPECT_EQ(graph.replays(), captured && device().is_cuda() ? 6 : 0);
    StateDict state = average.state_dict();
    state.merge(lion.state_dict());
    return state;
  };
  EXPECT_TRUE(identical(train(true), train(false)));
}

TEST(OwnOptimizer, LionOnTwoRanksSurvivesAnOverflowOnOneAndAKill) {
  // Trains from the last save, if there is one. With `dies`, rank 1 is killed two steps after saving.
  const auto train = [](Group group, const std::string& folder, bool dies) {
    training::Accelerator accelerator(
        {.precision = F16, .seed = 0, .device = device(), .group = group, .scaler = {.init_scale = 16}});
    nn::Sequential net = small_net();
    Lion lion(net.parameters(), {.lr = 0.01, .max_grad_norm = 1});
    optim::AveragedModel average(small_net(1), {.decay = 0.5});
    accelerator.prepare("net", net);
    accelerator.prepare("lion", lion);
    accelerator.prepare("average", average);
    if (accelerator.has_state(folder)) accelerator.load_state(folder);
    for (int64_t step = accelerator.steps(); step < 7; ++step) {
      if (dies && step == 3) accelerator.save_state(folder);
      if (dies && step == 5 && group.rank() == 1) std::raise(SIGKILL);
      const auto autocast = accelerator.autocast();
      const double blow_up = step % 3 == 1 && group.rank() == 1 ? 1e9 : 1;
      accelerator.backward(square(net(randn({4, 4}, on_device())) - 1).mean() * blow_up);
      average.update_parameters(net, accelerator.step(lion).skipped);
      accelerator.zero_grad();
    }
    EXPECT_EQ(lion.skipped_steps(), 2);
    EXPECT_TRUE(same_on_all(group, net));
    return cat({flat_weights(net), flat_weights(average.module), accelerator.loss_scale().view({1})});
  };
  on_processes(
      2,
      [&](int /*rank*/) {
        EXPECT_TRUE(
            throws([&] { train(dist::init_process_group(), shared_folder() + "/run", true); }, {"rank 1"}));
      },
      1);
  on_ranks(2, [&](Group group) {
    EXPECT_TRUE(identical(train(group, shared_folder() + "/run", false),
                          train(group, shared_folder() + "/none", false)));
  });
}

/// The weights after ten steps on the gradients of a case in reference/generate.py are PyTorch's.
template <class Optimizer, class Options>
Verdict follows_pytorch(const std::string& name, const Options& options, double limit) {
  const StateDict inputs = reference("matrix_inputs", F64);
  const Tensors params{inputs.at("wide").requires_grad_(), inputs.at("tall").requires_grad_()};
  const Tensor start = cat({params[0].flatten(), params[1].flatten()}).detach();
  Optimizer optimizer(params, options);
  for (int i = 0; i < 10; ++i) {
    params[0].set_grad(inputs.at("wide_gradients")[i]);
    params[1].set_grad(inputs.at("tall_gradients")[i]);
    optimizer.step();
  }
  return within(limit, cat({params[0].flatten(), params[1].flatten()}) - start,
                reference(name, F64).at("moved"));
}

TEST(RMSprop, MatchesPyTorchOverTenSteps) {
  using optim::RMSprop;
  using Options = optim::RMSpropOptions;
  EXPECT_TRUE(follows_pytorch<RMSprop>("rmsprop", Options{}, reference_tolerance(F64)));
  EXPECT_TRUE(follows_pytorch<RMSprop>(
      "rmsprop_options",
      Options{.lr = 0.1, .alpha = 0.9, .eps = 0.01, .weight_decay = 0.1, .momentum = 0.5, .centered = true},
      reference_tolerance(F64)));
}

TEST(Muon, MatchesPyTorchOverTenSteps) {
  using optim::Muon;
  using Options = optim::MuonOptions;
  EXPECT_TRUE(follows_pytorch<Muon>("muon", Options{}, tolerance(BF16)));
  EXPECT_TRUE(follows_pytorch<Muon>("muon_options",
                                    Options{.lr = 0.1,
                                            .weight_decay = 0,
                                            .momentum = 0.5,
                                            .nesterov = false,
                                            .ns_steps = 3,
                                            .adjust_lr_fn = optim::AdjustLr::MatchRmsAdamW},
                                    tolerance(BF16)));
}

Values rates_under(const optim::Schedule& schedule, int steps) {
  const Tensor x = leaf({0}, F64);
  optim::SGD optimizer({x}, {.lr = 1, .schedule = schedule});
  Values rates;
  for (int i = 0; i < steps; ++i) {
    const double before = x.item();
    const double announced = optimizer.scheduled_lr();
    x.set_grad(vec({-1}, F64));
    optimizer.step();
    rates.push_back(x.item() - before);
    EXPECT_NEAR(announced, rates.back(), 1e-12);
  }
  return rates;
}

TEST(Schedules, CyclesAndFloorsMatchPyTorch) {
  using enum optim::Decay;
  const StateDict expected = reference("schedules", F64);
  const double limit = reference_tolerance(F64);
  EXPECT_TRUE(near(expected.at("one_cycle"),
                   rates_under({.decay = OneCycle, .total_steps = 12, .final_div_factor = 10}, 12), limit));
  EXPECT_TRUE(
      near(expected.at("restarts"), rates_under({.decay = CosineWarmRestarts, .step_size = 5}, 12), limit));
  EXPECT_TRUE(
      near(expected.at("longer_restarts"),
           rates_under({.decay = CosineWarmRestarts, .step_size = 3, .min_lr_rate = 0.1, .t_mult = 2}, 12),
           limit));
  EXPECT_TRUE(near(expected.at("floor"),
                   rates_under({.decay = Cosine, .total_steps = 11, .min_lr_rate = 0.1}, 12), limit));
  EXPECT_EQ(rates_under({.decay = Linear, .warmup_steps = 1, .total_steps = 3, .min_lr_rate = 0.5}, 5),
            Values({0, 1, 0.75, 0.5, 0.5}));
  EXPECT_EQ(rates_under({.decay = Step, .step_size = 1, .gamma = 0.5, .min_lr_rate = 0.375}, 3),
            Values({1, 0.5, 0.375}));
  EXPECT_TRUE(throws([] { rates_under({.decay = OneCycle, .warmup_steps = 1, .total_steps = 5}, 0); },
                     {"^SGD", "pct_start"}));
  EXPECT_TRUE(throws([] { rates_under({.decay = CosineWarmRestarts}, 0); }, {"^SGD", "step_size"}));
}

TEST(AveragedModel, AveragesWeightsAndCopiesOrAveragesBuffers) {
  for (const bool use_buffers : {false, true}) {
    nn::BatchNorm1d model(1);
    model.to(device());
    optim::AveragedModel average(nn::BatchNorm1d(1), {.decay = 0.75, .use_buffers = use_buffers});
    const nn::BatchNorm1d& shadow = average.module;
    for (const double value : {4, 100, 8}) {
      for (const auto& [name, tensor] : model.state_dict()) tensor.fill_(value);
      average.update_parameters(model, vec({value})[0] == 100);
    }
    EXPECT_TRUE(equals(cat({shadow.weight, shadow.running_mean}), {5, use_buffers ? 5.0 : 8.0}));
    EXPECT_TRUE(equals(shadow.num_batches_tracked, {8}) &&
                equals(average.state_dict().at("n_averaged"), {2}));
    EXPECT_FALSE(shadow.is_training());
    EXPECT_TRUE(throws([&] { average.update_parameters(shadow); }, {"^update_parameters", "same tensor"}));
    EXPECT_TRUE(throws([&] { average.update_parameters(nn::BatchNorm1d(2)); },
                       {"^update_parameters", "weight", "[2]"}));
  }
}

}  // namespace
}  // namespace lockstep::test
