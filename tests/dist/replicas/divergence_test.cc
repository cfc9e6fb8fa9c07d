// Whatever would let the ranks drift apart is an error on all of them.
#include <lockstep/dist/transport/group.h>

#include "dist/replicas/replicas.h"

namespace lockstep::test {
namespace {

/// Enough for a GPU, whose errors come some steps late.
constexpr int kStepsUntilRaised = 10;

/// Two ranks with a model under DataParallel that holds gradients.
void with_gradients(const std::function<void(Group group, Pair& model, optim::Optimizer& optimizer)>& body) {
  on_ranks(2, [&](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group);
    optim::SGD optimizer(model.parameters(), {.lr = 0.5});
    sloped(model.a + model.b, 1).backward();
    body(group, model, optimizer);
  });
}

void step_repeatedly(optim::Optimizer& optimizer) {
  for (int i = 0; i < kStepsUntilRaised; ++i) optimizer.step();
}

TEST(Divergence, UnequalRatesAreAnErrorAtTheNextStep) {
  with_gradients([](Group group, Pair& model, optim::Optimizer& optimizer) {
    optimizer.set_lr(group.rank() == 0 ? 1e-4 : 0.1);
    EXPECT_TRUE(throws([&] { optimizer.step(); }, {"rank 0", "lr 0.0001", "rank 1", "lr 0.1"}));
    EXPECT_TRUE(equals(model.a, {1}));
    optimizer.set_lr(0.25);
    optimizer.step();
    EXPECT_TRUE(equals(model.a, {0.75}));
  });
}

TEST(Divergence, OtherUnequalOptionsAreAnErrorToo) {
  with_gradients([](Group group, Pair& model, optim::Optimizer& /*optimizer*/) {
    optim::Adam adam(model.parameters(), {.weight_decay = 0.1 * group.rank()});
    EXPECT_THROW(adam.step(), dist::MismatchError);
    EXPECT_TRUE(throws([&] { optim::clip_grad_norm_({model.a}, 1 + group.rank()); }, {"at 1", "at 2"}));
    EXPECT_TRUE(throws([&] { optim::clip_grad_norm_({group.rank() == 0 ? model.a : model.b}, 1); },
                       {"^clip_grad_norm_", "includes a on rank 0 but not on rank 1"}));
  });
}

TEST(Divergence, FreezingOnOneRankIsAnErrorThatNamesTheParameter) {
  with_gradients([](Group group, Pair& model, optim::Optimizer& optimizer) {
    model.b.requires_grad_(group.rank() == 0);
    EXPECT_TRUE(throws([&] { optimizer.step(); }, {"b is frozen on rank 1 and trainable on rank 0"}));
  });
}

TEST(Divergence, ASyncBackwardOnOneRankOnlySaysWhatEachCalled) {
  with_gradients([](Group group, Pair& model, optim::Optimizer& optimizer) {
    const auto train = [&] {
      sloped(model.a, 1).backward({.sync = group.rank() == 0});
      optimizer.step();
    };
    EXPECT_TRUE(throws(train, {"backward with {.sync = true}", "step of SGD"}));
  });
}

TEST(Divergence, AWeightOnOneRankOnlyIsAnError) {
  with_gradients([](Group group, Pair& model, optim::Optimizer& optimizer) {
    optimizer.zero_grad();
    sloped(model.a, 1).backward({.weight = group.rank() == 0 ? TensorOrScalar() : 2});
    EXPECT_TRUE(throws([&] { optimizer.step(); }, {"gradient of a", "with a weight on rank 1"}));
  });
}

TEST(Divergence, AnUncoveredParameterWithAGradientIsRefusedOnAllRanks) {
  with_gradients([](Group group, Pair& model, optim::Optimizer& /*optimizer*/) {
    nn::Linear head(1, 1, {.bias = false});
    head.to(device());
    optim::SGD optimizer({model.a, head.weight});
    optimizer.step();
    if (group.rank() == 1) sloped(head.weight, 1).backward();
    EXPECT_TRUE(
        throws([&] { optimizer.step(); }, {"^step", "weight has a gradient on rank 1", "mark_local"}));
  });
}

TEST(Divergence, ConvertingOrDetachingOnOneRankIsAnError) {
  with_gradients([](Group group, Pair& model, optim::Optimizer& optimizer) {
    Pair other;
    auto other_ddp = std::make_optional<dist::DataParallel>(other, group);
    if (group.rank() == 1) model.to(F64);
    EXPECT_TRUE(throws([&] { optimizer.step(); }, {"dtypes", "rank 1"}));
    if (group.rank() == 1) other_ddp.reset();
    EXPECT_TRUE(throws([&] { optimizer.step(); }, {"4 tensors on rank 0 and 2 on rank 1"}));
  });
}

TEST(Divergence, WritingAParameterOnOneRankIsAnErrorUntilItIsEqualAgain) {
  with_gradients([](Group group, Pair& model, optim::Optimizer& optimizer) {
    if (group.rank() == 0) model.load_state_dict({{"b", vec({5})}}, {.strict = false});
    for (int attempt = 0; attempt < 2; ++attempt)
      EXPECT_TRUE(throws([&] { step_repeatedly(optimizer); }, {"b differs between the ranks"}));
    group.broadcast(model.b.detach());
    step_repeatedly(optimizer);
    EXPECT_TRUE(same_on_all(group, model));
  });
}

TEST(Divergence, WritingDifferentValuesOnAllRanksIsAnError) {
  with_gradients([](Group group, Pair& model, optim::Optimizer& optimizer) {
    model.a.detach().fill_(group.rank());
    EXPECT_TRUE(throws([&] { step_repeatedly(optimizer); }, {"a differs between the ranks"}));
  });
}

TEST(Divergence, WritesThatLeaveTheRanksEqualAreFine) {
  with_gradients([](Group group, Pair& model, optim::Optimizer& optimizer) {
    for (int step = 0; step < kStepsUntilRaised; ++step) {
      optimizer.step();
      model.a.detach().clamp_(-1, 1);
      if (group.rank() == 0) model.b.detach().mul_(2).div_(2);
    }
    EXPECT_TRUE(equals(cat({model.a, model.b}), {-1, -4}));
  });
}

TEST(Divergence, OptimizersThatHaveTakenUnequalStepsAreFoundAtOnce) {
  with_gradients([](Group group, Pair& model, optim::Optimizer& /*optimizer*/) {
    optim::SGD warm(model.parameters(), {.momentum = 0.9});
    optim::SGD fresh(model.parameters(), {.momentum = 0.9});
    warm.step();
    EXPECT_TRUE(
        throws([&] { (group.rank() == 0 ? warm : fresh).step(); }, {"after 1 steps", "after 0 steps"}));
  });
}

TEST(Divergence, UnequalOptimizerStateIsFoundWithinAHundredSteps) {
  with_gradients([](Group group, Pair& model, optim::Optimizer& /*optimizer*/) {
    optim::SGD sgd(model.parameters(), {.momentum = 0.9});
    sgd.step();
    StateDict state = sgd.state_dict();
    state.at("0.momentum_buffer").mul_(group.rank());
    sgd.load_state_dict(state);
    const auto train = [&] {
      for (int i = 0; i < 100 + kStepsUntilRaised; ++i) sgd.step();
    };
    EXPECT_TRUE(throws(train, {"a differs between the ranks", "optimizers' states"}));
  });
}

TEST(Divergence, ARankThatLeftOutATransferBreaksTheGroup) {
  with_gradients([](Group group, Pair& /*model*/, optim::Optimizer& optimizer) {
    group.all_reduce(zeros({1}));  // connects Gloo
    if (group.rank() == 0) group.impl().start_all_reduce(zeros({1}));
    EXPECT_TRUE(throws([&] { optimizer.step(); }, {"^rank 1 gave up", "without a transfer"}));
  });
}

TEST(Divergence, AnExceptionInASyncBackwardBreaksTheGroup) {
  with_gradients([](Group group, Pair& model, optim::Optimizer& optimizer) {
    const Tensor loss = custom_op(
        "fragile", {model.a}, [](const Tensors& inputs) { return inputs[0].sum(); },
        [&](const BackwardContext& /*context*/) {
          if (group.rank() == 1) throw Error("a bug");
          return Tensors{vec({1})};
        });
    const auto backward = [&] {
      loss.backward({.sync = true});
      synchronize(device());
    };
    EXPECT_TRUE(throws(backward, {"a bug"}));
    EXPECT_TRUE(throws([&] { optimizer.step(); }, {"^rank 1 gave up", "a bug"}));
  });
}

TEST(Divergence, DifferentModelsAreRefusedWithTheFirstDifference) {
  on_ranks(2, [](Group group) {
    const nn::Linear model(3, 2 + group.rank());
    EXPECT_TRUE(throws([&] { const dist::DataParallel ddp(model, group); },
                       {"rank 0 has weight [2, 3]", "rank 1 has weight [3, 3]"}));
    EXPECT_TRUE(throws([&] { const dist::DataParallel ddp(model, group, {.bucket_cap_mb = 0}); },
                       {"^DataParallel", "bucket_cap_mb"}));
  });
}

TEST(Divergence, AnIndexOutOfRangeOnOneGpuSkipsTheStepOnAll) {
  if (!device().is_cuda()) GTEST_SKIP() << "the CPU raises a bad index before there is a gradient";
  with_gradients([](Group group, Pair& model, optim::Optimizer& optimizer) {
    model.a.index_select(0, vec({7.0 * group.rank()}, I64)).sum().backward();
    EXPECT_TRUE(throws([&] { step_repeatedly(optimizer); }, {group.rank() == 0 ? "out of range" : "7"}));
    EXPECT_TRUE(equals(model.a, {1}));
  });
}

TEST(Divergence, ARefusedSyncBackwardChangesNothing) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group);
    const optim::SGD optimizer(model.parameters(), {.lr = 1});
    sloped(model.a, 2).backward({.weight = 3});
    const Tensor loss = sloped(model.a, 10);
    const Tensors inputs = group.rank() == 0 ? Tensors{model.a} : model.parameters();
    EXPECT_TRUE(throws<dist::MismatchError>(
        [&] { loss.backward({.inputs = inputs, .weight = 1, .sync = true}); }, {"includes b"}));
    EXPECT_TRUE(equals(model.a.grad(), {2}));
    loss.backward({.weight = 1, .sync = true});
    EXPECT_TRUE(equals(model.a.grad(), {(3 * 2 + 10) / 4.0}));
  });
}

}  // namespace
}  // namespace lockstep::test
