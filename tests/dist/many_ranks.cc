// Trains a tiny model on any number of ranks, and counts what a rank spends on keeping in step with the
// others. Usage: lockstep-run -n RANKS -- lockstep_many_ranks STEPS [sharded]

#include <filesystem>
#include <iostream>

#include <unistd.h>

#include <lockstep/dist/control/channel.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/lockstep.h>

namespace {

using namespace lockstep;
using detail::concat;

/// Without the one that lists them.
int64_t count_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}) - 1;
}

void train(const dist::ProcessGroup& group, int64_t steps, bool sharded, int64_t descriptors_before) {
  const int64_t control_descriptors = count_descriptors() - descriptors_before;
  training::Accelerator accelerator(
      {.seed = 0, .device = Device::cpu(), .group = group, .data_parallel = {.shard_optimizer = sharded}});
  nn::Sequential model(nn::Linear(4, 16), nn::Tanh(), nn::Linear(16, 1));
  optim::AdamW optimizer(model.parameters(), {.lr = 0.03, .max_grad_norm = 1});
  accelerator.prepare("model", model);
  accelerator.prepare("optimizer", optimizer);
  std::cout << concat('[', group.rank(), "] is process ", getpid(), '\n') << std::flush;

  const Tensor x = randn({8, 4});
  const auto loss = [&] { return mse_loss(model(x), x.sum(1, true)); };
  const Tensor first = loss().detach();
  const detail::ControlTraffic before = group.impl().control_traffic();
  for (int64_t step = 0; step < steps; ++step) {
    accelerator.backward(loss());
    accelerator.step(optimizer);
  }
  const detail::ControlTraffic after = group.impl().control_traffic();

  const Tensor losses = stack({first, loss().detach()});
  group.all_reduce(losses, dist::ReduceOp::Avg);
  // A child's next call may have come early, which the division rounds away.
  const auto per_step = [&](int64_t total) { return (total + steps / 2) / steps; };
  const Tensor most =
      tensor(std::vector{per_step(after.messages - before.messages), per_step(after.bytes - before.bytes),
                         control_descriptors, count_descriptors() - descriptors_before});
  group.all_reduce(most, dist::ReduceOp::Max);
  const Tensor weights = model.parameters().front().detach();
  if (!(cat(group.all_gather(weights.unsqueeze(0))) == weights).all().item<bool>())
    throw Error("the weights differ");
  if (group.rank() != 0) return;
  std::cout << concat("ranks ", group.world_size(), " messages ", most[0].item(), " bytes ", most[1].item(),
                      " control_descriptors ", most[2].item(), " descriptors ", most[3].item(), " loss ",
                      losses[0].item(), " then ", losses[1].item(), '\n');
}

}  // namespace

int main(int argc, char** argv) {
  std::string rank = "?";
  try {
    const int64_t descriptors = count_descriptors();
    const dist::ProcessGroup group = dist::init_process_group();
    rank = std::to_string(group.rank());
    train(group, argc > 1 ? std::stoll(argv[1]) : 1, argc > 2, descriptors);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << concat('[', rank, "] ", error.what(), '\n');
    return 1;
  }
}
