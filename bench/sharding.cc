// Compares a sharded AdamW with a plain one, in turns within one job. Start it with lockstep-run. Rank 0
// prints the bytes per parameter that the fullest rank holds between steps, and the steps' times.

#include <algorithm>
#include <iomanip>
#include <iostream>

#include <lockstep/lockstep.h>

#include "common/flags.h"
#include "timing.h"

namespace {

using namespace lockstep;

/// Of one plain and one sharded step each, so that both meet the same load on the machine.
constexpr int kRoundsPerOrder = 40;

struct Layers {
  const char* name;
  int64_t count;
  int64_t width;
};

/// Layers side by side on one input, under autocast, so that each weight has its 16-bit copy.
class Run {
 public:
  Run(const Layers& layers, const dist::ProcessGroup& group, std::optional<Device> device, bool sharded)
      : accelerator_({.precision = DType::BF16,
                      .device = device,
                      .group = group,
                      .data_parallel = {.shard_optimizer = sharded}}) {
    const int64_t before = memory_stats(this->device()).live_bytes;
    for (int64_t i = 0; i < layers.count; ++i)
      model_.append(nn::Linear(layers.width, layers.width, {.bias = false}));
    accelerator_.prepare("model", model_);
    weights_ = model_.parameters();
    optimizer_.emplace(weights_, optim::AdamWOptions{.max_grad_norm = 1});
    accelerator_.prepare("optimizer", *optimizer_);
    input_ = randn({8, layers.width}, {.device = this->device()});
    for (int i = 0; i < 2; ++i) step();
    const Tensor most = tensor(memory_stats(this->device()).live_bytes - before);
    group.all_reduce(most, dist::ReduceOp::Max);
    bytes_per_parameter = most.item() / static_cast<double>(layers.count * layers.width * layers.width);
  }

  Device device() const { return accelerator_.device(); }

  double milliseconds() {
    return bench::median_ms(device(), {.warm_up = 0, .timed = 1}, [&] { step(); });
  }

  double bytes_per_parameter;

 private:
  void step() {
    const auto autocast = accelerator_.autocast();
    std::vector<Tensor> outputs;
    outputs.reserve(weights_.size());
    for (const Tensor& weight : weights_) outputs.push_back(linear(input_, weight));
    accelerator_.backward(square(cat(outputs).to(DType::F32)).mean());
    accelerator_.step(*optimizer_);
  }

  training::Accelerator accelerator_;
  nn::Sequential model_;
  std::vector<Tensor> weights_;
  std::optional<optim::AdamW> optimizer_;
  Tensor input_;
};

void compare(const Layers& layers, const dist::ProcessGroup& group, std::optional<Device> device) {
  std::vector<double> ratios;
  double plain_ms = 0;
  double plain_bytes = 0;
  double sharded_bytes = 0;
  // The model that is built second gets a more fragmented heap, which costs it about 4% with small tensors.
  for (const bool sharded_first : {false, true}) {
    // Each has a group of its own, since all models of one group share their agreements.
    Run first(layers, dist::init_process_group(), device, sharded_first);
    Run second(layers, dist::init_process_group(), device, !sharded_first);
    Run& plain = sharded_first ? second : first;
    Run& sharded = sharded_first ? first : second;
    for (int i = 0; i < kRoundsPerOrder; ++i) {
      plain_ms = plain.milliseconds();
      ratios.push_back(sharded.milliseconds() / plain_ms);
    }
    plain_bytes = plain.bytes_per_parameter;
    sharded_bytes = sharded.bytes_per_parameter;
  }
  std::ranges::sort(ratios);
  if (group.rank() != 0) return;
  const auto quartile = [&](size_t number) { return ratios[ratios.size() * number / 4]; };
  std::cout << std::fixed << std::setprecision(2) << layers.name << ": " << plain_bytes
            << " bytes per parameter plain and " << sharded_bytes << " sharded, where 10 + 8/ranks is "
            << 10 + 8.0 / group.world_size() << "; a sharded step takes " << quartile(2) << " (quartiles "
            << quartile(1) << " and " << quartile(3) << ") of a plain one's " << plain_ms << " ms\n";
}

}  // namespace

int main(int argc, char** argv) {
  std::optional<Device> device;
  samples::Flags flags("sharding",
                       "Compares a sharded optimizer with a plain one. Start it with lockstep-run.");
  flags.add("device", device, "By default a GPU if there is one");
  return flags.run(argc, argv, [&] {
    const dist::ProcessGroup group = dist::init_process_group();
    for (const Layers& layers :
         {Layers{"24 tensors of 1,000,000", 24, 1000}, Layers{"5,000 tensors of 1,024", 5000, 32}})
      compare(layers, group, device);
    return 0;
  });
}
