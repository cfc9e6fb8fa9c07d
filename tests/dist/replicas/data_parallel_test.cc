// Gradients and weights under DataParallel, against arithmetic and against one process.
#include "dist/replicas/replicas.h"
#include "support/gan.h"

namespace lockstep::test {
namespace {

/// A regression loss plus a gradient penalty, both means over the rows.
Tensor penalised_loss(nn::Sequential& net, In rows) {
  const Tensor x = rows.clone().requires_grad_();
  const Tensor y = net(x);
  const Tensor slope = grad(y.sum(), x, {.create_graph = true});
  return square(y).mean() + 10 * square(slope.norm(2, 1) - 1).mean();
}

void expect_training_like_one_process(Group group) {
  for (const bool sync : {true, false}) {
    nn::Sequential alone = small_net();
    nn::Sequential net = small_net(group.rank());
    const dist::DataParallel ddp(net, group, kTinyBuckets);
    optim::Adam alone_optimizer(alone.parameters(), {.lr = 0.01});
    optim::Adam optimizer(net.parameters(), {.lr = 0.01});
    for (int step = 0; step < 3; ++step) {
      const Tensor batch = sample({6, 4}, F32);
      alone_optimizer.zero_grad();
      optimizer.zero_grad();
      penalised_loss(alone, batch).backward();
      penalised_loss(net, own_rows(group, batch)).backward({.sync = sync});
      if (sync) {
        EXPECT_TRUE(within(1e-5, flat_gradient(net), flat_gradient(alone)));
      }
      EXPECT_TRUE(matches(optim::clip_grad_norm_(net.parameters(), 0.5),
                          optim::clip_grad_norm_(alone.parameters(), 0.5)));
      EXPECT_TRUE(within(1e-5, flat_gradient(net), flat_gradient(alone)));
      alone_optimizer.step();
      optimizer.step();
    }
    EXPECT_TRUE(within(1e-6, flat_weights(net), flat_weights(alone)));
    EXPECT_TRUE(same_on_all(group, net));
  }
}

TEST(DataParallel, OneRankTrainsLikeOneProcess) { on_ranks(1, expect_training_like_one_process); }
TEST(DataParallel, TwoRanksTrainLikeOneProcess) { on_ranks(2, expect_training_like_one_process); }
TEST(DataParallel, ThreeRanksTrainLikeOneProcess) { on_ranks(3, expect_training_like_one_process); }

TEST(DataParallel, ReplicasFromDifferentSeedsBecomeEqualButKeepTheirOwnNoise) {
  on_ranks(2, [](Group group) {
    manual_seed(group.rank());
    nn::Sequential net = small_net(group.rank(), true);
    net(sample({4, 4}, F32) + group.rank());
    const StateDict before = snapshot(net);
    const dist::DataParallel ddp(net, group);
    EXPECT_TRUE(same_on_all(group, net));
    EXPECT_EQ(static_cast<bool>(identical(net.state_dict(), before)), group.rank() == 0);
    EXPECT_FALSE(same_on_all(group, randn(8, on_device())));
    EXPECT_FALSE(same_on_all(group, nn::Dropout(0.5)(ones(64, on_device()))));
  });
}

TEST(DataParallel, AnUnusedWeightIsNeitherUpdatedNorDecayed) {
  on_ranks(2, [](Group group) {
    for (const bool sync : {true, false}) {
      Pair model;
      const dist::DataParallel ddp(model, group);
      optim::SGD optimizer(model.parameters(), {.lr = 1, .weight_decay = 0.5});
      sloped(model.a, group.rank() == 0 ? 1 : 3).backward({.sync = sync});
      optimizer.step();
      EXPECT_TRUE(equals(model.a.grad(), {2}));
      EXPECT_FALSE(model.b.grad().defined());
      EXPECT_TRUE(equals(cat({model.a, model.b}), {1 - 2.5, 1}));
    }
  });
}

TEST(DataParallel, AWeightThatOneRankUsesGetsItsShareOnAll) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group, {.bucket_cap_mb = 1e-6});
    for (int step = 0; step < 2; ++step) {
      model.zero_grad();
      sloped(group.rank() == step ? model.a : model.b, 4 + 2 * group.rank()).backward({.sync = true});
      EXPECT_TRUE(equals(cat({model.a.grad(), model.b.grad()}), step == 0 ? Values{2, 3} : Values{3, 2}));
    }
  });
}

TEST(DataParallel, ARankWhoseBackwardReachesNoParameterTakesPart) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group);
    sloped(group.rank() == 0 ? leaf({1}) : model.a, 6).backward({.sync = true});
    EXPECT_TRUE(equals(model.a.grad(), {3}));
  });
}

TEST(DataParallel, ADoubleBackwardIsAveraged) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group);
    const Tensor x = leaf({1.0 + group.rank()});
    const int64_t sent = group.bytes_communicated();
    const Tensor slope = grad((model.a * square(x) + model.b).sum(), x, {.create_graph = true});
    EXPECT_EQ(group.bytes_communicated(), sent);
    square(slope).sum().backward({.sync = true});
    EXPECT_TRUE(equals(model.a.grad(), {20}));
  });
}

TEST(DataParallel, ActivationCheckpointsChangeNoBitEvenIfALayerIsUsedTwice) {
  on_ranks(2, [](Group group) {
    const Tensor x = own_rows(group, sample({8, 4}, F32));
    const auto trained = [&](bool checkpoints) {
      nn::Sequential net = small_net(0, true);
      const dist::DataParallel ddp(net, group, kTinyBuckets);
      optim::SGD optimizer(net.parameters(), {.lr = 0.1});
      manual_seed(group.rank());
      const auto part = [&](In input) { return dropout(net(input)); };
      const auto run = [&](In input) { return checkpoints ? checkpoint(part, input) : part(input); };
      (run(x) * run(2 * x)).sum().backward({.sync = true});
      optimizer.step();
      EXPECT_TRUE(same_on_all(group, net));
      return snapshot(net);
    };
    EXPECT_TRUE(identical(trained(true), trained(false)));
  });
}

TEST(DataParallel, BackwardCallsBeforeAndAfterAReductionAddUp) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group);
    optim::SGD optimizer(model.parameters(), {.lr = 1});
    const double own = group.rank() == 0 ? 1 : 3;
    const int64_t sent = group.bytes_communicated();
    sloped(model.a + model.b, own).backward();
    EXPECT_TRUE(equals(model.a.grad(), {own}));
    EXPECT_EQ(group.bytes_communicated(), sent);
    sloped(model.a, own).backward({.sync = true});
    EXPECT_TRUE(equals(model.a.grad(), {4}));
    if (group.rank() == 1) sloped(model.a, 10).backward();
    optimizer.step();
    EXPECT_TRUE(equals(cat({model.a, model.b}), {1 - 9, 1 - 2}));
  });
}

TEST(DataParallel, WhatWasReducedIsNotSentAgain) {
  on_ranks(2, [](Group group) {
    nn::Linear model(100, 100);
    model.to(device());
    const dist::DataParallel ddp(model, group);
    optim::SGD optimizer(model.parameters());
    const int64_t before = group.bytes_communicated();
    model(sample({1, 100}, F32)).sum().backward({.weight = 1, .sync = true});
    optim::clip_grad_norm_(model.parameters(), 1);
    optimizer.step();
    EXPECT_NEAR(group.bytes_communicated() - before, 4 * 10100, 128);
  });
}

TEST(DataParallel, GradientsLiveInTheBucketsAndNowhereElse) {
  on_ranks(2, [](Group group) {
    nn::Sequential model(nn::Linear(256, 256), nn::Linear(256, 256));
    model.to(device());
    const dist::DataParallel ddp(model, group);
    const int64_t before = memory_stats(device()).live_bytes;
    for (int step = 0; step < 2; ++step) model(sample({1, 256}, F32)).sum().backward({.sync = true});
    EXPECT_NEAR(memory_stats(device()).live_bytes - before, 4 * 2 * 257 * 256, 16384);
  });
}

TEST(DataParallel, WeightsCountOverRanksAndMicroBatches) {
  on_ranks(2, [](Group group) {
    for (const bool sync : {true, false}) {
      Pair model;
      const dist::DataParallel ddp(model, group);
      optim::SGD optimizer(model.parameters(), {.lr = 1});
      // Only the last of the four calls reaches b, but all count for it, as on one process.
      sloped(model.a, group.rank() == 0 ? 8 : 0).backward({.weight = group.rank() == 0 ? 1 : 3});
      sloped(group.rank() == 0 ? model.a : model.b, 4).backward({.weight = 2, .sync = sync});
      optimizer.step();
      EXPECT_TRUE(equals(cat({model.a.grad(), model.b.grad()}), {(8 + 8) / 8.0, 8 / 8.0}));
      EXPECT_TRUE(equals(cat({model.a, model.b}), {-1, 0}));
    }
  });
}

TEST(DataParallel, ALaterWeightAlsoCountsForBucketsThatItDoesNotReach) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group, {.bucket_cap_mb = 1e-6});
    optim::SGD optimizer(model.parameters(), {.lr = 1});
    sloped(model.a, group.rank() == 0 ? 2 : 6).backward({.weight = 1, .sync = true});
    EXPECT_TRUE(equals(model.a.grad(), {4}));
    if (group.rank() == 0) sloped(model.b, 2).backward({.weight = 2});
    optimizer.step();
    EXPECT_TRUE(equals(cat({model.a.grad(), model.b.grad()}), {8 / 4.0, 4 / 4.0}));
  });
}

TEST(DataParallel, AnEmptyLastBatchLeavesTheOtherRanksGradientAtFullWeight) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group);
    optim::SGD optimizer(model.parameters(), {.lr = 1});
    const Tensor batch = group.rank() == 0 ? vec({}) : vec({2, 4});
    (model.a * batch).mean().backward({.weight = batch.numel(), .sync = true});
    EXPECT_FALSE(optimizer.step().skipped.item<bool>());
    EXPECT_TRUE(equals(model.a, {1 - 3}));

    optimizer.zero_grad();
    (model.a * vec({})).mean().backward({.weight = 0, .sync = true});
    EXPECT_FALSE(optimizer.step().skipped.item<bool>());
    EXPECT_TRUE(equals(model.a, {1 - 3}));
    EXPECT_EQ(optimizer.applied_steps(), 1);
  });
}

TEST(DataParallel, AnOverflowOnOneRankSkipsOnAllAndKeepsTheScalesEqual) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group);
    optim::Adam optimizer(model.parameters());
    amp::GradScaler scaler({.init_scale = 1024});
    scaler.backward(sloped(model.a, group.rank() == 0 ? 1 : kInf), {.sync = true});
    EXPECT_TRUE(scaler.step(optimizer).skipped.item<bool>());
    EXPECT_EQ(scaler.get_scale(), 512);

    optimizer.zero_grad();
    if (group.rank() == 1) scaler.backward(sloped(model.a, kInf));
    EXPECT_TRUE(scaler.step(optimizer).skipped.item<bool>());
    EXPECT_EQ(scaler.get_scale(), 256);
    EXPECT_TRUE(equals(model.a, {1}));
  });
}

TEST(DataParallel, MixedPrecisionMatchesFp32OnOneProcess) {
  on_ranks(2, [](Group group) {
    const Tensor batch = sample({8, 4}, F32);
    nn::Sequential alone = small_net();
    square(alone(batch)).mean().backward();
    for (const DType precision : {F16, BF16}) {
      nn::Sequential net = small_net();
      const dist::DataParallel ddp(net, group, kTinyBuckets);
      amp::GradScaler scaler({.init_scale = group.rank() == 0 ? 1024.0 : 256.0});
      const amp::Autocast autocast(precision);
      scaler.backward(square(net(own_rows(group, batch)).to(F32)).mean(), {.sync = true});
      EXPECT_TRUE(within(precision == F16 ? 2e-3 : 2e-2, flat_gradient(net), flat_gradient(alone)));
      EXPECT_TRUE(same_on_all(group, flat_gradient(net)));
    }
  });
}

TEST(DataParallel, Bf16OnTheWireHalvesTheTrafficAndRoundsTo8Bits) {
  on_ranks(2, [](Group group) {
    nn::Linear model(1024, 1, {.bias = false});
    model.to(device());
    const dist::DataParallel ddp(model, group, {.bf16_compression = true});
    const int64_t before = group.bytes_communicated();
    sloped(model.weight, group.rank() == 0 ? 1 + 1 / 1024.0 : 3).backward({.sync = true});
    EXPECT_EQ(group.bytes_communicated() - before, 2 * 1024);
    EXPECT_TRUE(equals(model.weight.grad(), Values(1024, 2)));
  });
}

TEST(DataParallel, AWeightTiedAcrossModelsIsReducedOnceAndOutlastsEither) {
  on_ranks(2, [](Group group) {
    Pair first;
    Pair second;
    second.a = first.b = first.a;
    auto first_ddp = std::make_optional<dist::DataParallel>(first, group);
    const dist::DataParallel second_ddp(second, group);
    const double own = group.rank() == 0 ? 1 : 3;
    sloped(first.a + first.b + second.a + second.b, own).backward({.sync = true});
    EXPECT_TRUE(equals(cat({first.a.grad(), second.b.grad()}), {6, 2}));
    first_ddp.reset();
    sloped(second.a, own).backward({.sync = true});
    EXPECT_TRUE(equals(cat({first.a.grad(), second.b.grad()}), {8, 2}));
  });
}

TEST(DataParallel, InputsNarrowASyncBackwardToTheirBuckets) {
  on_ranks(2, [](Group group) {
    Pair generator;
    Pair critic;
    const dist::DataParallel generator_ddp(generator, group);
    const dist::DataParallel critic_ddp(critic, group);
    const double own = group.rank() == 0 ? 1 : 3;
    sloped(critic.a, own).backward();
    sloped(generator.a * critic.a, own).backward({.inputs = generator.parameters(), .sync = true});
    EXPECT_TRUE(equals(cat({generator.a.grad(), critic.a.grad()}), {2, own}));
  });
}

TEST(DataParallel, BatchNormAllowsTwoForwardsAndItsBuffersAgreeAfterTheStep) {
  on_ranks(2, [](Group group) {
    nn::Sequential net = small_net(0, true);
    const dist::DataParallel ddp(net, group);
    optim::SGD optimizer(net.parameters());
    const Tensor batch = sample({4, 4}, F32);
    const int64_t sent = group.bytes_communicated();
    const Tensor loss = square(net(batch + group.rank())).mean() + square(net(batch * 2)).mean();
    EXPECT_EQ(group.bytes_communicated(), sent);
    loss.backward({.sync = true});
    optimizer.step();
    EXPECT_TRUE(same_on_all(group, net));
    EXPECT_TRUE(equals(net.state_dict().at("1.num_batches_tracked"), {2}));
    net.eval();
    if (group.rank() == 0) net(batch);  // alone, which must not wait for anyone
    EXPECT_TRUE(same_on_all(group, net(batch)));
  });
}

TEST(DataParallel, AFrozenEncoderStaysIdenticalAndSilentUntilItIsUnfrozen) {
  on_ranks(2, [](Group group) {
    nn::Sequential model;
    nn::Sequential& encoder = model.append(small_net(0, true));
    nn::Linear& decoder = model.append(nn::Linear(2, 512, {.bias = false}));
    model.to(device());
    const dist::DataParallel ddp(model, group);
    optim::AdamW optimizer(model.parameters());
    const auto step = [&] {
      const int64_t before = group.bytes_communicated();
      model.train();
      optimizer.zero_grad();
      square(model(own_rows(group, sample({8, 4}, F32)))).mean().backward({.sync = true});
      optim::clip_grad_norm_(decoder.parameters(), 1);
      optimizer.step();
      return group.bytes_communicated() - before;
    };
    step();
    encoder.freeze();
    const StateDict frozen = snapshot(encoder);
    const int64_t fault_flag = device().is_cuda() ? 8 : 0;
    for (int i = 0; i < 2; ++i) EXPECT_EQ(step(), 4 * 2 * 512 + fault_flag);
    EXPECT_TRUE(identical(encoder.state_dict(), frozen));
    for (const Tensor& parameter : encoder.parameters()) EXPECT_FALSE(parameter.grad().defined());

    encoder.unfreeze();
    step();
    EXPECT_FALSE(identical(encoder.state_dict().at("0.weight"), frozen.at("0.weight")));
    EXPECT_TRUE(same_on_all(group, model));
  });
}

TEST(DataParallel, GradientsSurviveFreezingAndConversionInMidWindow) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group);
    optim::SGD optimizer(model.parameters(), {.lr = 1});
    const double own = group.rank() == 0 ? 1 : 3;
    sloped(model.a + model.b, own).backward({.sync = true});
    model.b.requires_grad_(false);
    sloped(model.a, own).backward();
    model.to(F64);
    optimizer.step();
    EXPECT_TRUE(equals(cat({model.a, model.b}), {1 - 4, 1}));
  });
}

TEST(DataParallel, LocalParametersStayLocalButShareTheNormAndTheSkip) {
  on_ranks(2, [](Group group) {
    Pair model;
    model.b.detach().fill_(group.rank());
    dist::mark_local({model.b});
    const dist::DataParallel ddp(model, group);
    optim::SGD optimizer(model.parameters(), {.lr = 1, .max_grad_norm = 6.5});
    const double own = group.rank() == 0 ? 3 : 4;
    (sloped(model.a, 12) + sloped(model.b, own)).backward({.sync = true});
    EXPECT_TRUE(near(optimizer.step().grad_norm, {13}));
    EXPECT_TRUE(near(cat({model.a, model.b}), {1 - 6, group.rank() - own / 2}));

    optimizer.zero_grad();
    (sloped(model.a, 1) + sloped(model.b, group.rank() == 0 ? 1 : kNan)).backward();
    EXPECT_TRUE(optimizer.step().skipped.item<bool>());
    EXPECT_TRUE(throws([&] { dist::mark_local({model.a}); }, {"^mark_local", "before"}));
  });
}

TEST(DataParallel, OneRankCanTrainAnotherModelAloneMeanwhile) {
  on_ranks(2, [](Group group) {
    const Pair shared;
    const dist::DataParallel ddp(shared, group);
    if (group.rank() == 0) {
      Pair probe;
      optim::SGD optimizer(probe.parameters(), {.lr = 1});
      training::Accelerator alone({.device = device(), .group = dist::ProcessGroup()});
      alone.prepare("probe", probe);
      alone.prepare("optimizer", optimizer);
      alone.backward(sloped(probe.a, 3));
      alone.step(optimizer);
      EXPECT_TRUE(equals(probe.a, {1 - 3}));
    }
    group.barrier();
  });
}

TEST(DataParallel, AModelIsLocalAgainAfterwards) {
  on_ranks(2, [](Group group) {
    Pair model;
    optim::SGD optimizer(model.parameters(), {.lr = 1});
    {
      const dist::DataParallel ddp(model, group);
      sloped(model.a, group.rank() == 0 ? 1 : 3).backward({.sync = true});
    }
    if (group.rank() == 0) {
      sloped(model.a, 5).backward();
      optimizer.step();
    }
    EXPECT_TRUE(equals(model.a, {group.rank() == 0 ? 1.0 - 7 : 1.0}));
  });
}

}  // namespace
}  // namespace lockstep::test
