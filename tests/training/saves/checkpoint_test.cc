// What a checkpoint holds, and where it can be loaded.
#include <set>

#include "training/accelerator/accelerator_test.h"

namespace lockstep::test {
namespace {

using dist::ProcessGroup;
namespace fs = std::filesystem;

/// A run whose next step depends on every kind of state.
struct Everything {
  explicit Everything(const ProcessGroup& group)
      : accelerator(here({.precision = F16,
                          .accumulation_steps = 2,
                          .seed = 1,
                          .group = group,
                          .scaler = {.init_scale = 1 << 17, .growth_interval = 2}})),
        mean_loss(group) {
    accelerator.prepare("model", model);
    accelerator.prepare("optimizer", optimizer);
    accelerator.prepare("scheduler", scheduler);
    accelerator.prepare("loader", loader);
    accelerator.prepare("noise", noise);
    accelerator.prepare("mean_loss", mean_loss);
  }

  void train_until(int64_t steps) {
    while (accelerator.steps() < steps) {
      for (const data::Batch& batch : loader) {
        const auto autocast = accelerator.autocast();
        const Tensor x = batch[0].unsqueeze(1) / 8 + draw();
        const Tensor loss = mse_loss(model(x).to(F32), x * 3);
        accelerator.backward(loss, {.weight = batch.size()});
        mean_loss.add(loss, batch.size());
        if (!accelerator.sync_gradients()) continue;
        accelerator.step(optimizer);
        scheduler.step(1);
        if (accelerator.steps() == steps) break;
      }
    }
  }

  Tensor draw() const {
    const GeneratorGuard guard(noise);
    return rand({}, on_device());
  }

  StateDict state() const {
    StateDict all = model.state_dict();
    all.merge(optimizer.state_dict());
    all["scale"] = accelerator.loss_scale();
    all["mean_loss"] = tensor(mean_loss.compute(), {.dtype = F64});
    return all;
  }

  Accelerator accelerator;
  nn::Sequential model{nn::Linear(1, 4), nn::BatchNorm1d(4), nn::Dropout(0.25), nn::Linear(4, 1)};
  optim::AdamW optimizer{model.parameters(), {.lr = 0.1, .schedule = {.warmup_steps = 3}}};
  optim::ReduceLROnPlateau scheduler{optimizer, {.factor = 0.5, .patience = 2}};
  data::DataLoader loader = numbers(18, {.batch_size = 3, .shuffle = true});
  Generator noise{static_cast<uint64_t>(accelerator.process_index())};
  training::Metric mean_loss;
};

void check_resume(const ProcessGroup& group) {
  StateDict unbroken;
  {
    Everything run(group);
    run.train_until(5);
    run.accelerator.save_state(shared_folder());
    run.train_until(9);
    unbroken = run.state();
    ASSERT_GT(run.optimizer.skipped_steps(), 0);
    ASSERT_GT(run.optimizer.applied_steps(), 2);
  }
  Everything resumed(group);
  resumed.accelerator.load_state(shared_folder());
  EXPECT_EQ(resumed.accelerator.steps(), 5);
  EXPECT_LT(resumed.loader.state_dict().at("position").item(), 18);
  resumed.train_until(9);
  EXPECT_TRUE(identical(resumed.state(), unbroken));
}

TEST(SavedState, ResumesInMidEpochToTheSameBits) { on_ranks(1, check_resume); }
TEST(SavedState, ResumesInMidEpochToTheSameBitsOnTwoRanks) { on_ranks(2, check_resume); }

TEST(SavedState, TenStepsOfTwoRanksContinueAtSample80OnFour) {
  const auto phase = [](const ProcessGroup& group) {
    Descent run({.seed = 1, .device = Device::cpu(), .group = group});
    data::DataLoader loader = numbers(200, {.batch_size = 4});
    Generator common(9);
    run.accelerator.prepare("loader", loader);
    run.accelerator.prepare("common", common);
    const auto draw_common = [&] {
      const GeneratorGuard guard(common);
      return rand({1});
    };
    if (group.world_size() == 2) {
      for (int i = 0; i < 10; ++i) run.step(loader.next().size());
      draw_common();
      run.accelerator.save_state(shared_folder());
      return;
    }
    run.accelerator.load_state(shared_folder());
    EXPECT_EQ(run.w(), -40);
    const Tensor samples = run.accelerator.gather_for_metrics(loader.next()[0]);
    EXPECT_EQ(samples.amin().item(), 80);
    EXPECT_EQ(samples.amax().item(), 79 + 4 * group.world_size());
    const auto distinct = [&](const Tensor& own) {
      const Values all = values(run.accelerator.gather_for_metrics(own));
      return std::set(all.begin(), all.end()).size();
    };
    EXPECT_EQ(distinct(rand({1})), group.world_size());
    EXPECT_EQ(distinct(draw_common()), 1);
  };
  const auto body = [&](int /*rank*/) { phase(dist::init_process_group()); };
  on_processes(2, body);
  on_processes(4, body);
  if (!is_rank()) phase(ProcessGroup());
}

struct Tied : nn::Module {
  explicit Tied(double value, bool tied = true) {
    embed.w.detach().fill_(value);
    if (tied) head.w = embed.w;
  }
  Weights& embed = child("embed", Weights({0, 0}));
  Weights& head = child("head", Weights({0, 0}));
};

TEST(SavedState, StoresTiedWeightsOnceAndLeavesThemTied) {
  const auto with = [](double value, const auto& action) {
    Accelerator accelerator(here());
    Tied model(value);
    Weights other({0, 0});
    other.w = model.embed.w;
    accelerator.prepare("other", other);
    accelerator.prepare("model", model);
    action(accelerator, model, other);
  };
  with(3, [](Accelerator& accelerator, Tied&, Weights&) {
    const fs::path save = accelerator.save_state(shared_folder());
    EXPECT_EQ(load_safetensors(save / "model.safetensors").size(), 1);
    EXPECT_EQ(load_safetensors(save / "other.safetensors").size(), 0);
  });
  with(0, [](Accelerator& accelerator, Tied& model, Weights& other) {
    accelerator.load_state(shared_folder());
    EXPECT_TRUE(model.head.w.is_same(model.embed.w));
    EXPECT_TRUE(other.w.is_same(model.embed.w));
    EXPECT_TRUE(equals(model.head.w, {3, 3}));
  });
}

TEST(SavedState, RefusesToTieWhatWasSavedApart) {
  for (const bool tied : {false, true}) {
    Accelerator accelerator(here());
    Tied model(1, tied);
    accelerator.prepare("model", model);
    if (!tied) accelerator.save_state(shared_folder());
    if (tied) {
      EXPECT_TRUE(throws([&] { accelerator.load_state(shared_folder()); }, {"model/head.w is tied"}));
    }
  }
}

TEST(SavedState, OptimizerStateFollowsNamesNotPositions) {
  for (const bool resumed : {false, true}) {
    Accelerator accelerator(here());
    Weights a;
    Weights b;
    optim::SGD optimizer(resumed ? Tensors{b.w, a.w} : Tensors{a.w, b.w}, {.lr = 1, .momentum = 0.5});
    accelerator.prepare("optimizer", optimizer);
    accelerator.prepare("a", a);
    accelerator.prepare("b", b);
    if (resumed) accelerator.load_state(shared_folder());
    accelerator.backward(resumed ? a({0}) + b({0}) : a({2}) + b({20}));
    accelerator.step(optimizer);
    accelerator.save_state(shared_folder());
    EXPECT_TRUE(equals(cat({a.w, b.w}), resumed ? Values{-3, -30} : Values{-2, -20}));
  }
}

TEST(SavedState, RefusesToGiveAParameterAnotherGroupsRate) {
  for (const bool swapped : {false, true}) {
    Accelerator accelerator(here());
    Weights a;
    Weights b;
    const optim::ParamGroup slow{.params = {a.w}, .lr = 1};
    const optim::ParamGroup fast{.params = {b.w}, .lr = 2};
    optim::SGD optimizer(swapped ? std::vector{fast, slow} : std::vector{slow, fast});
    accelerator.prepare("optimizer", optimizer);
    accelerator.prepare("a", a);
    accelerator.prepare("b", b);
    if (!swapped) accelerator.save_state(shared_folder());
    if (swapped) {
      EXPECT_TRUE(
          throws([&] { accelerator.load_state(shared_folder()); }, {"a/w is in group 1", "was in group 0"}));
    }
  }
}

TEST(SavedState, EachRankKeepsItsOwnPositionInAnUnshardedLoader) {
  const auto resume = [](const ProcessGroup& group, bool sharded) {
    Accelerator accelerator(here({.group = group}));
    data::DataLoader loader = numbers(9, {.sharded = sharded});
    accelerator.prepare("loader", loader);
    accelerator.load_state(shared_folder());
    return loader.next().indices.at(0);
  };
  on_ranks(2, [&](const ProcessGroup& group) {
    Accelerator accelerator(here({.group = group}));
    data::DataLoader loader = numbers(9, {.batch_size = 2 + 3 * group.rank(), .sharded = false});
    accelerator.prepare("loader", loader);
    loader.next();
    accelerator.save_state(shared_folder());
    EXPECT_EQ(resume(group, false), 2 + 3 * group.rank());
    EXPECT_EQ(resume(group, true), 2 + group.rank());
    EXPECT_EQ(resume(ProcessGroup(), false), 2);
  });
}

TEST(SavedState, RanksThatReadDifferentSavesAllRefuse) {
  on_ranks(2, [](const ProcessGroup& group) {
    Descent run({.group = group});
    const fs::path first = run.accelerator.save_state(shared_folder());
    run.model.w.detach().fill_(1);
    const fs::path second = run.accelerator.save_state(shared_folder());
    EXPECT_THROW(run.accelerator.load_state(group.rank() == 0 ? first : second), dist::MismatchError);
    EXPECT_EQ(run.w(), 1);
  });
}

TEST(SavedState, RestoresWhatWasFrozen) {
  Accelerator accelerator(here());
  Tied model(1, false);
  Weights fixed;
  accelerator.prepare("model", model);
  accelerator.prepare("fixed", fixed);
  model.embed.freeze();
  fixed.w.requires_grad_(false);
  accelerator.save_state(shared_folder());
  model.embed.unfreeze();
  model.head.freeze();
  fixed.w.requires_grad_();
  accelerator.load_state(shared_folder());
  EXPECT_FALSE(model.embed.is_training() || model.embed.w.requires_grad() || fixed.w.requires_grad());
  EXPECT_TRUE(model.head.is_training() && model.head.w.requires_grad());
}

TEST(SavedState, KeepsTheUsersValuesExactly) {
  Accelerator accelerator(here());
  int64_t count = INT64_MAX - 1;
  double best = 0.1;
  std::string text("a\0\xff", 3);
  std::string nothing;
  Tensor average = vec({1, 2});
  Tensor history = vec({1, 2, 3});
  Tensor unset;
  const Tensor other_handle = average;
  accelerator.prepare("count", count);
  accelerator.prepare("best", best);
  accelerator.prepare("text", text);
  accelerator.prepare("nothing", nothing);
  accelerator.prepare("average", average);
  accelerator.prepare("history", history);
  accelerator.prepare("unset", unset);
  accelerator.save_state(shared_folder());
  count = 0;
  best = 0;
  text = nothing = "other";
  average.zero_();
  history = {};
  unset = vec({1});
  accelerator.load_state(shared_folder());
  EXPECT_EQ(count, INT64_MAX - 1);
  EXPECT_EQ(best, 0.1);
  EXPECT_EQ(text, std::string("a\0\xff", 3));
  EXPECT_EQ(nothing, "");
  EXPECT_TRUE(equals(other_handle, {1, 2}));
  EXPECT_TRUE(equals(history, {1, 2, 3}));
  EXPECT_EQ(history.device(), device());
  EXPECT_FALSE(unset.defined());
}

TEST(SavedState, TakesALogBackToTheSaveButDoesNotInsistOnTrackers) {
  Descent run;
  Notebook notebook;
  run.accelerator.prepare("notebook", notebook);
  run.accelerator.log({{"kept", vec({1})}});
  run.accelerator.save_state(shared_folder());
  run.accelerator.log({{"lost", vec({2})}});
  Notebook added;
  run.accelerator.prepare("added", added);
  run.accelerator.load_state(shared_folder());
  EXPECT_EQ(notebook.lines, std::vector<std::string>{"0 kept=1"});
  EXPECT_NO_THROW(Descent().accelerator.load_state(shared_folder()));
}

TEST(SavedState, SavingIsRefusedInMidWindowAndLoadingDropsTheWindow) {
  Descent run({.accumulation_steps = 2});
  run.accelerator.save_state(shared_folder());
  run.accelerator.backward(run.model({9}));
  EXPECT_TRUE(throws([&] { run.accelerator.save_state(shared_folder()); }, {"^save_state", "mid-window"}));
  run.accelerator.load_state(shared_folder());
  run.step(1);
  EXPECT_EQ(run.w(), -1);
}

TEST(SavedState, MissingExtraOrMisfittingStateIsAnErrorThatChangesNothing) {
  Descent saved;
  Weights wide({1, 2});
  int64_t count = 5;
  saved.accelerator.prepare("count", count);
  saved.accelerator.prepare("wide", wide);
  saved.step(1);
  saved.optimizer.set_lr(0.5);
  saved.accelerator.save_state(shared_folder());

  const auto expect_refusal = [](const auto& prepare_more, const std::vector<std::string>& parts) {
    Descent run;
    int64_t own_count = 0;
    run.accelerator.prepare("count", own_count);
    prepare_more(run.accelerator);
    EXPECT_TRUE(throws([&] { run.accelerator.load_state(shared_folder()); }, parts));
    EXPECT_EQ(run.w(), 0);
    EXPECT_EQ(own_count, 0);
    EXPECT_EQ(run.optimizer.lr(), 1);
    EXPECT_EQ(run.optimizer.applied_steps(), 0);
    EXPECT_EQ(run.accelerator.steps(), 0);
  };
  Weights narrow;
  Tied renamed(0);
  expect_refusal([](Accelerator&) {}, {"^load_state", "save-000001", "model 'wide'", "not prepared"});
  expect_refusal([&](Accelerator& a) { a.prepare("new", narrow); }, {"lacks the model 'new'"});
  expect_refusal([&](Accelerator& a) { a.prepare("wide", count); }, {"'wide' was saved as model"});
  expect_refusal([&](Accelerator& a) { a.prepare("wide", narrow); }, {"'wide'", "[1]", "[2]"});
  expect_refusal([&](Accelerator& a) { a.prepare("wide", renamed); }, {"missing: embed.w", "unexpected: w"});
}

TEST(SavedState, LocalParametersAreSavedPerRankAndBuffersOnce) {
  const auto phase = [](const ProcessGroup& group) {
    Accelerator accelerator(here({.group = group}));
    Weights own;
    nn::BatchNorm1d norm(1, {.momentum = 1});
    dist::mark_local(own.parameters());
    optim::SGD optimizer(own.parameters(), {.lr = 1, .momentum = 0.5});
    accelerator.prepare("own", own);
    accelerator.prepare("norm", norm);
    accelerator.prepare("optimizer", optimizer);
    if (group.world_size() == 1) {
      EXPECT_TRUE(throws([&] { accelerator.load_state(shared_folder()); }, {"local to each of its 2 ranks"}));
      return;
    }
    const double gradient = 2 + 2 * group.rank();
    const auto step = [&](double given) {
      accelerator.backward(own({given}));
      accelerator.step(optimizer);
    };
    step(gradient);
    norm(vec({gradient, gradient}).unsqueeze(1));
    accelerator.save_state(shared_folder());
    step(100);
    accelerator.load_state(shared_folder());
    EXPECT_TRUE(equals(norm.running_mean, {2}));
    step(0);
    EXPECT_EQ(own.w.item(), -1.5 * gradient);
  };
  on_ranks(2, phase);
  if (!is_rank() && !IsSkipped()) phase(ProcessGroup());
}

TEST(SavedState, MovesBetweenTheCpuAndTheDeviceAndBetweenPrecisions) {
  int steps = 0;
  for (const Device where : {Device::cpu(), device(), Device::cpu()}) {
    Accelerator accelerator(here({.precision = steps == 1 ? F16 : F32, .device = where}));
    Weights model;
    optim::Adam optimizer(model.parameters(), {.lr = 0.1});
    accelerator.prepare("model", model);
    accelerator.prepare("optimizer", optimizer);
    ASSERT_EQ(accelerator.has_state(shared_folder()), steps > 0);
    if (steps > 0) accelerator.load_state(shared_folder());
    accelerator.backward(model({1}));
    accelerator.step(optimizer);
    accelerator.save_state(shared_folder());
    ++steps;
    EXPECT_EQ(model.w.device(), where);
    EXPECT_TRUE(near(model.w, {-0.1 * steps}));
    EXPECT_TRUE(near(optimizer.state_dict().at("0.exp_avg"), {1 - std::pow(0.9, steps)}));
  }
}

TEST(SavedState, ASaveTakesAtMostOneTensorOfHostMemory) {
  constexpr int64_t kElements = 1 << 14;
  Accelerator accelerator(here());
  nn::Sequential model;
  for (int i = 0; i < 4; ++i) model.append(nn::Linear(kElements, 1));
  optim::Adam optimizer(model.parameters());
  accelerator.prepare("model", model);
  accelerator.prepare("optimizer", optimizer);
  for (const Tensor& parameter : model.parameters()) parameter.set_grad(parameter.detach());
  optimizer.step();

  reset_peak_memory_stats(Device::cpu());
  const int64_t before = memory_stats().peak_bytes;
  const fs::path save = accelerator.save_state(shared_folder());
  EXPECT_GT(file_size(save / "optimizer.safetensors"), 8 * 4 * kElements);
  EXPECT_LT(memory_stats().peak_bytes - before, (device().is_cpu() ? 0.25 : 1.25) * 4 * kElements);
}

}  // namespace
}  // namespace lockstep::test
