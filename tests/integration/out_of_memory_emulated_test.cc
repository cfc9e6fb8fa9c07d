#include "emulator/emulator.h"
#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

TEST(OutOfMemory, TrainingGoesOnWithASmallerBatch) {
  if (device().is_cpu()) GTEST_SKIP() << "only the emulated device can be made to run out";
  nn::Sequential model(nn::Linear(1, 1024, {.bias = false}), nn::ReLU());
  model.to(device());
  const Tensor weight = nn::init::constant_(model.parameters()[0], 1);
  optim::SGD optimizer({weight}, {.lr = 256});
  const auto train = [&](int64_t batch) {
    optimizer.zero_grad();
    model(ones({batch, 1}, {.device = device()})).mean().backward();
    optimizer.step();
  };
  empty_cache(device());
  const int64_t before = memory_stats(device()).live_bytes;

  // The linear layer's 40 MiB of output fit, and ReLU's do not.
  const emulator::FaultGuard guard({.memory_limit = 78 << 20});
  EXPECT_TRUE(throws([&] { train(10240); }, {"^out of memory", "40.0 MiB"}));
  EXPECT_EQ(memory_stats(device()).live_bytes, before);
  train(4);
  EXPECT_TRUE(equals(weight, Values(1024, 1 - 256.0 / 1024)));
}

/// Runs `work` while rank 1 gets no more memory, and has used up the cached blocks of 128 KiB or more.
void with_rank_one_full(const dist::ProcessGroup& group, const std::function<void()>& work) {
  const emulator::FaultGuard guard({.memory_limit = group.rank() == 1 ? 0 : -1});
  Tensors ballast;
  const auto fill = [&] {
    while (true) ballast.push_back(empty({128, 256}, on_device()));
  };
  if (group.rank() == 1) {
    EXPECT_TRUE(throws<OutOfMemoryError>(fill, {"out of memory"}));
  }
  work();
}

TEST(OutOfMemory, AShardedStepFailsOnAllRanksAndCanBeRepeated) {
  if (device().is_cpu()) GTEST_SKIP() << "only the emulated device can be made to run out";
  on_ranks(2, [](const dist::ProcessGroup& group) {
    nn::Linear layer(256, 256, {.bias = false});
    layer.to(device());
    nn::init::constant_(layer.weight, 1);
    const dist::DataParallel ddp(layer, group, {.shard_optimizer = true});
    optim::SGD optimizer(layer.parameters(), {.lr = 1, .momentum = 0.5});
    layer.weight.sum().backward({.sync = true});
    with_rank_one_full(
        group, [&] { EXPECT_TRUE(throws<OutOfMemoryError>([&] { optimizer.step(); }, {"out of memory"})); });
    optimizer.step();
    EXPECT_TRUE(equals(layer.weight, Values(size_t{256} * 256, 0)));
  });
}

TEST(OutOfMemory, AShardedSaveFailsOnAllRanksAndCanBeRepeated) {
  if (device().is_cpu()) GTEST_SKIP() << "only the emulated device can be made to run out";
  const std::string folder = shared_folder();
  on_ranks(2, [&](const dist::ProcessGroup& group) {
    training::Accelerator accelerator(
        {.device = device(), .group = group, .data_parallel = {.shard_optimizer = true}});
    nn::Linear layer(256, 256, {.bias = false});
    accelerator.prepare("layer", layer);
    optim::SGD optimizer(layer.parameters(), {.lr = 1, .momentum = 0.5});
    accelerator.prepare("optimizer", optimizer);
    accelerator.backward(layer.weight.sum() * 3);
    accelerator.step(optimizer);
    with_rank_one_full(group, [&] {
      EXPECT_TRUE(throws<OutOfMemoryError>([&] { accelerator.save_state(folder); }, {"out of memory"}));
      EXPECT_TRUE(throws<OutOfMemoryError>([&] { optimizer.state_dict(); }, {"out of memory"}));
    });
    EXPECT_FALSE(accelerator.has_state(folder));
    accelerator.save_state(folder);
    accelerator.load_state(folder);
    EXPECT_TRUE(equals(optimizer.state_dict().at("0.momentum_buffer"), Values(size_t{256} * 256, 3)));
  });
}

}  // namespace
}  // namespace lockstep::test
