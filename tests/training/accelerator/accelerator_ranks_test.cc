// The accelerator on several ranks.
#include <csignal>

#include "training/accelerator/accelerator_test.h"

namespace lockstep::test {
namespace {

using dist::ProcessGroup;

TEST(AcceleratorOnRanks, AnEmptyLastBatchLeavesTheOtherRanksGradientAtFullWeight) {
  on_ranks(2, [](const ProcessGroup& group) {
    Descent run({.group = group});
    data::DataLoader loader = numbers(3);
    run.accelerator.prepare("loader", loader);
    for (const data::Batch& batch : loader) {
      run.accelerator.backward((run.model.w * batch[0]).mean(), {.weight = batch.size()});
      run.accelerator.step(run.optimizer);
    }
    EXPECT_EQ(run.w(), -(0.5 + 2));
  });
}

TEST(AcceleratorOnRanks, ALossThatReachesNoParameterCountsItsWeightAndKeepsTheScalesEqual) {
  on_ranks(2, [](const ProcessGroup& group) {
    Descent run({.precision = F16, .group = group, .scaler = {.init_scale = 8}});
    const auto step = [&](const Tensor& idle_loss, double idle_weight, double gradient) {
      const bool idle = group.rank() == 0;
      run.accelerator.backward(idle ? idle_loss : run.model({gradient}), {.weight = idle ? idle_weight : 1});
      run.accelerator.step(run.optimizer);
    };
    step(tensor(0.0), 0, 4);
    EXPECT_EQ(run.w(), -4);
    step(tensor(0.0), 3, 4);
    EXPECT_EQ(run.w(), -5);
    step(leaf({1}).sum(), 1, 4);
    EXPECT_EQ(run.w(), -7);
    step(tensor(0.0), 0, kInf);
    EXPECT_EQ(run.w(), -7);
    EXPECT_EQ(run.accelerator.loss_scale().item(), 4);
    run.accelerator.backward(tensor(0.0), {.weight = group.rank()});
    EXPECT_TRUE(throws([&] { run.accelerator.step(run.optimizer); }, {"NoGrad"}));
  });
}

TEST(AcceleratorOnRanks, MetricsCountEverySampleOnce) {
  on_ranks(2, [](const ProcessGroup& group) {
    Accelerator accelerator(here({.group = group}));
    for (const int64_t samples : {5, 1}) {
      data::DataLoader loader = numbers(samples, {.batch_size = 2});
      Accelerator own(here({.group = group}));
      own.prepare("loader", loader);
      Tensors correct;
      for (const data::Batch& batch : loader)
        correct.push_back(own.gather_for_metrics(batch[0] == samples - 1));
      EXPECT_EQ(cat(correct).to(F64).mean().item(), 1.0 / samples);
    }
    EXPECT_TRUE(equals(accelerator.gather_for_metrics(leaf({1.0 + group.rank()}).sum()), {1, 2}));
    data::DataLoader dropping = numbers(1, {.drop_last = true});
    EXPECT_TRUE(throws([&] { accelerator.prepare("loader", dropping); }, {"drop_last leaves no batch"}));
  });
}

TEST(AcceleratorOnRanks, OneSeedGivesEqualModelsButDifferentNoiseAndOnlyRankZeroLogs) {
  on_ranks(2, [](const ProcessGroup& group) {
    manual_seed(3);
    const nn::Linear expected(2, 2);
    Accelerator accelerator(here({.seed = 3, .group = group}));
    nn::Linear model(2, 2);
    Notebook notebook;
    accelerator.prepare("model", model);
    accelerator.prepare("notebook", notebook);
    EXPECT_TRUE(equals(model.weight, values(expected.weight)));
    const Values noise = values(accelerator.gather_for_metrics(rand({1})));
    EXPECT_NE(noise[0], noise[1]);
    accelerator.log({{"rank", group.rank()}});
    accelerator.end_training();
    EXPECT_EQ(notebook.lines.size(), accelerator.is_main_process() ? 1 : 0);
  });
}

TEST(AcceleratorOnRanks, DisagreementIsAnErrorOnEveryRank) {
  on_ranks(2, [](const ProcessGroup& group) {
    EXPECT_TRUE(throws([&] { Accelerator(here({.accumulation_steps = 1 + group.rank(), .group = group})); },
                       {"accumulation_steps 1", "accumulation_steps 2"}));
    Accelerator accelerator(here({.group = group}));
    Weights model;
    EXPECT_TRUE(throws([&] { accelerator.prepare(group.rank() == 0 ? "a" : "b", model); }, {"'a'", "'b'"}));

    // No model is prepared at all, and only one rank reaches it.
    model.to(device());
    optim::SGD optimizer(model.parameters());
    accelerator.prepare("optimizer", optimizer);
    accelerator.backward(group.rank() == 1 ? model({1}) : tensor(0.0));
    EXPECT_TRUE(throws([&] { accelerator.clip_grad_norm_(model.parameters(), 1); }, {"prepare its model"}));
    EXPECT_TRUE(
        throws([&] { accelerator.step(optimizer); }, {"w has a gradient on rank 1", "prepare its model"}));
    EXPECT_EQ(model.w.item(), 0);
  });
}

TEST(AcceleratorOnRanks, ASignalToOneRankStopsAllAtTheSameStepAndASecondCtrlCKills) {
  const auto body = [](int rank) {
    const Accelerator accelerator({.device = Device::cpu(), .catch_signals = true});
    int step = 0;
    while (!accelerator.should_stop()) {
      if (++step == 3 && rank == 1) std::raise(SIGINT);
    }
    EXPECT_TRUE(equals(accelerator.gather_for_metrics(tensor(step)), {3, 3}));
    accelerator.wait_for_everyone();
    if (rank == 1) std::raise(SIGINT);
    EXPECT_THROW(accelerator.wait_for_everyone(), dist::CommunicationError);
  };
  on_processes(2, body, 1);
}

}  // namespace
}  // namespace lockstep::test
