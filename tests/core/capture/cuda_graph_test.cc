#include "core/capture/cuda_graph_test.h"

#include <thread>

namespace lockstep::test {
namespace {

class CudaGraphOnAGpu : public testing::Test {
  void SetUp() override {
    if (device().is_cpu()) GTEST_SKIP() << "the CPU captures nothing";
  }
};

TEST(CudaGraph, TwentyReplaysGiveTheBitsOfTwentyEagerSteps) {
  constexpr int kOverflowAt = 12;
  const auto train = [](bool captured) {
    const GeneratorGuard seeded(Generator(0));
    nn::Sequential critic(nn::Conv2d(1, 2, 2), nn::GroupNorm(1, 2), nn::Tanh(), nn::Flatten(),
                          nn::Dropout(0.2), nn::Linear(8, 1));
    critic.to(device());
    optim::AdamW optimizer(
        critic.parameters(),
        {.lr = 0.05,
         .max_grad_norm = 0.4,
         .schedule = {.decay = optim::Decay::Cosine, .warmup_steps = 4, .total_steps = 30}});
    amp::GradScaler scaler({.init_scale = 16, .growth_interval = 5});
    const CudaGraph::Function function = [&](const Tensors& inputs) {
      const amp::Autocast autocast(F16);
      const Tensor noise = randn_like(inputs[0]);
      const Tensor mixed = (inputs[0] + noise * tensor({0.5, 1.0, 2.0}, on_device())).requires_grad_();
      const Tensor slope = scaler.grad(critic(mixed).sum(), mixed, {.create_graph = true});
      const Tensor loss = critic(inputs[0]).mean() + square(slope.flatten(1).norm(2, 1) - 1).mean();
      scaler.backward(loss * inputs[1], {.weight = 3});
      const Tensor norm = optim::clip_grad_norm_(critic.parameters(), 0.5);
      const Tensor skipped = scaler.step(optimizer).skipped;
      optimizer.zero_grad();
      return Tensors{noise, skipped, loss.detach(), norm};
    };
    CudaGraph graph(device(), function);

    StateDict state;
    Tensor last_noise = zeros({4, 1, 3, 3}, on_device());
    for (int i = 0; i < 22; ++i) {
      const Tensors inputs{sin(counting({4, 1, 3, 3}) + i),
                           full({}, i == kOverflowAt ? 1e6 : 1, on_device())};
      const Tensors results = captured ? graph(inputs) : function(inputs);
      EXPECT_TRUE((results[0] != last_noise).all().item<bool>()) << i;
      EXPECT_EQ(results[1].item<bool>(), i == kOverflowAt) << i;
      last_noise = results[0];
      add_state(state, std::to_string(i),
                {{"noise", results[0]}, {"loss", results[2]}, {"norm", results[3]}});
    }
    EXPECT_EQ(graph.replays(), captured ? on_a_gpu(20) : 0);
    EXPECT_EQ(scaler.get_scale(), 16 * 4 / 2 * 2);
    EXPECT_NEAR(optimizer.scheduled_lr(), 0.025 * (1 + std::cos(M_PI * 17 / 26)), 1e-12);
    add_state(state, "model.", critic.state_dict());
    add_state(state, "optimizer.", optimizer.state_dict());
    add_state(state, "generator.", default_generator().state_dict());
    return state;
  };
  EXPECT_TRUE(identical(train(true), train(false)));
}

TEST(CudaGraph, ReplaysCheckpointsAdafactorOwnGeneratorsAndFreezingWithinTheStep) {
  const auto train = [](bool captured) {
    const GeneratorGuard seeded(Generator(0));
    const Generator own(5);
    nn::Sequential first(nn::Embedding(6, 4), nn::Dropout(0.5), nn::Linear(4, 4));
    nn::Linear second(4, 6);
    first.to(device());
    second.to(device());
    optim::Adafactor a(first.parameters());
    optim::SGD b(second.parameters(), {.lr = 0.1, .momentum = 0.9});
    const CudaGraph::Function function = [&](const Tensors& /*inputs*/) {
      const GeneratorGuard guard(own);
      const Tensor ids = randint(0, 6, {5}, on_device(I64));
      second.freeze();
      cross_entropy(second(checkpoint(first, ids)), ids).backward();
      second.unfreeze();
      a.step();
      cross_entropy(second(first(ids)), ids).backward();
      optim::step(a, b);
      first.zero_grad();
      second.zero_grad();
      const GeneratorGuard fixed(Generator(7));
      return Tensors{rand({3}, on_device())};
    };
    CudaGraph graph(device(), function);
    StateDict state;
    for (int i = 0; i < 5; ++i) state[std::to_string(i)] = (captured ? graph() : function({}))[0];
    EXPECT_EQ(graph.replays(), captured ? on_a_gpu(3) : 0);
    add_state(state, "first.", first.state_dict());
    add_state(state, "second.", second.state_dict());
    add_state(state, "own.", own.state_dict());
    return state;
  };
  EXPECT_TRUE(identical(train(true), train(false)));
}

using Events = std::map<std::string, std::function<void(Training&)>>;

void expect_replays_around(const Events& events, int64_t replays) {
  for (const auto& entry : events) {
    EXPECT_TRUE(acts_as_eagerly(replays, [&](Training& run) {
      run.steps(3);
      entry.second(run);
      run.steps(3);
    })) << entry.first;
  }
}

TEST(CudaGraph, KeepsItsCaptureThroughWhatLivesOnTheDevice) {
  const auto halve_weights = [](Training& run) {
    StateDict state = run.model.state_dict();
    state["0.weight"] = state["0.weight"] / 2;
    run.model.load_state_dict(state);
  };
  const auto evaluate = [](Training& run) {
    const amp::Autocast autocast(F16);
    run.model.eval();
    run.losses.push_back(run.model(run.batch()).detach().to(F32).sum());
    run.model.train();
  };
  expect_replays_around(
      {{"set_lr", [](Training& run) { run.optimizer.set_lr(0.5); }},
       {"an eager step", [](Training& run) { run.train({run.batch()}); }},
       {"a short batch", [](Training& run) { run.steps(1, 2); }},
       {"new weights", halve_weights},
       {"an evaluation", evaluate},
       {"a new loss scale",
        [](Training& run) { run.scaler.load_state_dict(amp::GradScaler({.init_scale = 2}).state_dict()); }},
       {"a new seed", [](Training& /*run*/) { manual_seed(9); }},
       {"a draw on the CPU", [](Training& /*run*/) { rand({1}); }},
       {"empty_cache", [](Training& /*run*/) { empty_cache(device()); }}},
      4);
}

TEST(CudaGraph, CapturesAgainAfterAChangeOnTheHost) {
  StateDict old_memory;
  const auto move_away_and_back = [&](Training& run) {
    old_memory = run.model.state_dict();
    run.model.to(Device::cpu());
    run.model.to(device());
  };
  const auto evaluate_in_bf16 = [](Training& run) {
    const amp::Autocast autocast(BF16);
    run.model(run.batch());
  };
  expect_replays_around(
      {{"eval", [](Training& run) { run.model.eval(); }},
       {"requires_grad_", [](Training& run) { run.model.parameters()[0].requires_grad_(false); }},
       {"freeze and unfreeze", [](Training& run) { run.model.freeze(), run.model.unfreeze(); }},
       {"to", move_away_and_back},
       {"another 16-bit type", evaluate_in_bf16},
       {"a loaded optimizer",
        [](Training& run) { run.optimizer.load_state_dict(run.optimizer.state_dict()); }},
       {"a pending gradient", [](Training& run) { run.model(run.batch()).sum().backward(); }},
       {"reset", [](Training& run) { run.graph.reset(); }}},
      2);
}

TEST(CudaGraph, FollowsNewShapesAndAParameterThatJoinsJustBeforeTheCapture) {
  EXPECT_TRUE(acts_as_eagerly(2, [](Training& run) {
    run.steps(3);
    run.steps(3, 2);
  }));
  // The first capture makes that parameter's moments, so it serves only once.
  EXPECT_TRUE(acts_as_eagerly(1, [](Training& run) {
    run.model.parameters()[0].requires_grad_(false);
    run.steps(1);
    run.model.parameters()[0].requires_grad_();
    run.steps(4);
  }));
}

TEST(CudaGraph, SeesNewValuesOfTensorsFromOutsideAndKeepsOldResults) {
  const Tensor total = zeros({}, on_device());
  Tensor offset = full({}, 10, on_device());
  const Tensor on_host = tensor(1.0);
  CudaGraph graph(device(), [&](const Tensors& inputs) {
    total.add_(inputs[0] * on_host);
    return Tensors{total + offset, inputs[1]};
  });
  Tensors results;
  const auto call_thrice = [&] {
    for (int i = 1; i <= 3; ++i) results.push_back(graph({tensor(1.0 * i), {}})[0]);
  };
  call_thrice();
  on_host.fill_(2);
  call_thrice();
  offset = full({}, 100, on_device());
  call_thrice();
  EXPECT_TRUE(equals(stack(results), {11, 13, 16, 18, 22, 28, 120, 124, 130}));
  EXPECT_EQ(graph.replays(), on_a_gpu(3));
}

TEST(CudaGraph, AReplayBumpsTheVersionsOfWhatItWrites) {
  Training run(true);
  run.steps(3);
  const Tensor from_weight = square(run.model.parameters()[0]).sum();
  const Tensor from_buffer = (leaf({1}) * run.model.buffers()[0]).sum();
  run.steps(1);
  EXPECT_TRUE(throws([&] { from_weight.backward(); }, {"0.weight", "changed in place"}));
  EXPECT_TRUE(throws([&] { from_buffer.backward(); }, {"changed in place"}));
  EXPECT_EQ(run.graph.replays(), on_a_gpu(2));
}

TEST(CudaGraph, RunsItsFunctionForAProfilerAnOuterGraphAndAnotherThread) {
  CudaGraph inner(device(), [](const Tensors& inputs) { return Tensors{2 * inputs[0]}; });
  CudaGraph outer(device(), [&](const Tensors& inputs) { return inner({inputs[0] + 1}); });
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(equals(outer({vec({1.0 * i})})[0], {2.0 * i + 2}));
  std::thread([&] { EXPECT_TRUE(equals(outer({vec({3})})[0], {8})); }).join();
  const Tensor x = vec({4});
  const Profiler profiler;
  EXPECT_TRUE(equals(outer({x})[0], {10}));
  EXPECT_EQ(outer.replays(), on_a_gpu(1));
}

TEST(CudaGraph, RefusesAnEmptyFunction) {
  EXPECT_TRUE(throws([] { const CudaGraph graph(device(), nullptr); }, {"^CudaGraph", "empty"}));
}

TEST_F(CudaGraphOnAGpu, ReplaysRaiseWhatEagerStepsWould) {
  Training run(true);
  run.steps(2);
  const auto diverge = [&] {
    for (int i = 0; i < 3 + 8; ++i) run.graph({run.batch() * kNan});
  };
  EXPECT_TRUE(throws(diverge, {"^step: 3 steps in a row", "0.weight"}));
  EXPECT_EQ(run.graph.replays(), 11);

  const Tensor table = vec({1, 2});
  CudaGraph look_up(device(),
                    [&](const Tensors& inputs) { return Tensors{table.index_select(0, inputs[0])}; });
  for (int i = 0; i < 2; ++i) look_up({vec({1}, I64)});
  EXPECT_TRUE(throws([&] { look_up({vec({2}, I64)})[0].item(); }, {"^index_select", "index 2"}));
}

TEST_F(CudaGraphOnAGpu, WhatAReplayWouldLeaveOutIsAnErrorThatNamesItAndTrainingGoesOn) {
  data::DataLoader loader(data::TensorDataset({zeros({2})}), {});
  training::Metric metric{dist::ProcessGroup()};
  const Tensor x = vec({1});
  const Events refused{{"item", [&](Training& /*run*/) { x.item(); }},
                       {"to_vector", [&](Training& /*run*/) { x.to_vector<float>(); }},
                       {"to", [&](Training& /*run*/) { x.to(Device::cpu()); }},
                       {"synchronize", [](Training& /*run*/) { synchronize(device()); }},
                       {"get_scale", [](Training& run) { run.scaler.get_scale(); }},
                       {"applied_steps", [](Training& run) { run.optimizer.applied_steps(); }},
                       {"set_lr", [](Training& run) { run.optimizer.set_lr(1); }},
                       {"randn", [](Training& /*run*/) { randn({1}); }},
                       {"manual_seed", [](Training& /*run*/) { manual_seed(1); }},
                       {"DataLoader::next", [&](Training& /*run*/) { loader.next(); }},
                       {"Metric::add", [&](Training& /*run*/) { metric.add(1); }}};
  for (const auto& entry : refused) {
    // The call has done what an eager one would have, up to the error.
    EXPECT_TRUE(acts_as_eagerly(1, [&](Training& run) {
      run.steps(1);
      run.in_mid_step = [&] { run.captured ? entry.second(run) : throw Error(entry.first + ": CudaGraph"); };
      EXPECT_TRUE(throws([&] { run.steps(1); }, {"^" + entry.first + ":", "CudaGraph"}));
      run.in_mid_step = [] {};
      run.steps(3);
    })) << entry.first;
  }
}

TEST_F(CudaGraphOnAGpu, AFunctionThatCannotBeReplayedIsAnError) {
  const auto calls = [](const CudaGraph::Function& function, const Tensor& input = vec({1})) {
    return [=] {
      CudaGraph graph(device(), function);
      for (int i = 0; i < 4; ++i) graph({input});
    };
  };
  Tensor total = vec({0});
  EXPECT_TRUE(throws(calls([&](const Tensors& inputs) { return Tensors{total = total + inputs[0]}; }),
                     {"^CudaGraph", "freed or replaced", "in place"}));
  EXPECT_TRUE(equals(total, {4}));
  const Tensor count = tensor(0);
  EXPECT_TRUE(throws(calls([&](const Tensors& /*inputs*/) { return Tensors{count.add_(1)}; }),
                     {"^CudaGraph", "CPU tensor", "written"}));
  const Tensor w = leaf({1});
  EXPECT_TRUE(throws(calls([&](const Tensors& /*inputs*/) { return w.sum().backward(), Tensors(); }),
                     {"^CudaGraph", "still holds a gradient", "zero_grad"}));
  const auto write = [](const Tensors& inputs) { return Tensors{inputs[0].zero_()}; };
  EXPECT_TRUE(throws(calls(write), {"^CudaGraph", "wrote to input 0"}));
  EXPECT_TRUE(throws(calls(write, w), {"^CudaGraph", "input 0 requires a gradient"}));
}

TEST_F(CudaGraphOnAGpu, ItsMemoryIsItsOwnUntilItEnds) {
  const auto held = [] {
    empty_cache(device());
    const MemoryStats stats = memory_stats(device());
    return stats.live_bytes + stats.cached_bytes;
  };
  const Tensor x = counting({100});
  const int64_t before = held();
  {
    Tensor kept;
    CudaGraph graph(device(), [&](const Tensors& inputs) {
      kept = (inputs[0] + 1) * 2;
      return Tensors{(kept + 1).sum()};
    });
    graph({x});
    graph({x});
    EXPECT_GT(held(), before);
    Tensors neighbours;
    for (int i = 0; i < 8; ++i) neighbours.push_back(zeros_like(x));
    EXPECT_EQ(graph({x + 1})[0].item(), 2 * 4950 + 500);
    EXPECT_FALSE(cat(neighbours).any().item<bool>());
    graph.reset();
    empty_cache(device());
    EXPECT_EQ(kept.sum().item(), 2 * 4950 + 400);
  }
  EXPECT_EQ(held(), before);
}

}  // namespace
}  // namespace lockstep::test
