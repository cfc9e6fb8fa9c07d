// LOCKSTEP_LONG_RUN_STEPS sets the length.
#include <cstdlib>
#include <fstream>

#include <malloc.h>

#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

struct Usage {
  int64_t tensor_bytes = memory_stats(device()).live_bytes;
  int64_t heap_bytes = static_cast<int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd);
  int64_t descriptors = count_entries("/proc/self/fd");
  int64_t threads = count_entries("/proc/self/task");
};

void train_long(const dist::ProcessGroup& group) {
  const char* length = std::getenv("LOCKSTEP_LONG_RUN_STEPS");
  const int64_t steps = length != nullptr ? std::stoll(length) : device().is_cpu() ? 2000 : 200;
  const std::filesystem::path folder = shared_folder() + "/" + std::to_string(group.world_size());
  training::Accelerator accelerator({.precision = F16, .seed = 0, .device = device(), .group = group});
  nn::Sequential model(nn::Linear(8, 16), nn::BatchNorm1d(16), nn::ReLU(), nn::Dropout(0.1),
                       nn::Linear(16, 1));
  optim::AdamW optimizer(model.parameters(), {.max_grad_norm = 1});
  data::DataLoader loader(data::TensorDataset({randn({80, 8}), randn({80, 1})}),
                          {.batch_size = 4, .shuffle = true, .num_workers = 1});
  training::Metric mean(group);
  training::JsonLinesTracker lines(folder);
  training::TensorBoardTracker board(folder);
  accelerator.prepare("model", model);
  accelerator.prepare("optimizer", optimizer);
  accelerator.prepare("loader", loader);
  accelerator.prepare("mean", mean);
  accelerator.prepare("lines", lines);
  accelerator.prepare("board", board);

  const auto usage_at = [&](int64_t last_step) {
    while (accelerator.steps() < last_step) {
      for (const data::Batch& batch : loader) {
        const auto autocast = accelerator.autocast();
        const Tensor loss = mse_loss(model(batch[0]), batch[1]);
        accelerator.backward(loss, {.weight = batch.size()});
        const optim::StepResult result = accelerator.step(optimizer);
        mean.add(loss, batch.size());
        accelerator.log({{"loss", loss}, {"norm", result.grad_norm}});
        if (accelerator.steps() % 100 == 0) accelerator.save_state(folder / "checkpoints");
      }
    }
    return Usage();
  };
  const Usage early = usage_at(steps / 2);
  const Usage late = usage_at(steps);
  EXPECT_EQ(late.tensor_bytes, early.tensor_bytes);
  EXPECT_EQ(late.descriptors, early.descriptors);
  EXPECT_LE(late.threads, early.threads + 1);  // the epoch's worker may still be ending
  // The allocator's caches move by a few blocks, however long the run. A GPU's libraries have their own.
  if (device().is_cpu()) {
    EXPECT_LE(late.heap_bytes, early.heap_bytes + 16384);
  }
}

TEST(LongRun, HoldsMemoryAndDescriptorsFlatThroughSavesAndLogs) {
  on_ranks(1, train_long);
  on_ranks(2, train_long);
}

}  // namespace
}  // namespace lockstep::test
