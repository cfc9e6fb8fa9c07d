// Two models, one loss: an encoder and a classifier head on Fashion-MNIST, each with its own learning rate
// and clipping. It saves every step, so it can be killed at any moment and resumed to the same bits.

#include <iostream>

#include <lockstep/lockstep.h>

#include "common/fashion.h"
#include "common/flags.h"
#include "common/outputs.h"

using namespace lockstep;

namespace {

constexpr double kEncoderRate = 1e-3;
constexpr double kHeadRate = 3e-3;

struct Settings {
  int64_t steps = 500;
  int64_t accumulation = 1;
  int64_t batch_size = 64;
  bool shared_optimizer = false;
  bool resume = false;
  bool shard_optimizer = false;
  DType precision = DType::F32;
  std::optional<Device> device;
  int64_t seed = 0;
  std::filesystem::path data = samples::kFashionFolder;
  std::filesystem::path out = "runs/two_models";
  std::string wandb;
};

std::vector<optim::AdamW> make_optimizers(const nn::Module& encoder, const nn::Module& head, bool shared) {
  const optim::ParamGroup slow{.params = encoder.parameters(), .lr = kEncoderRate};
  const optim::ParamGroup fast{.params = head.parameters(), .lr = kHeadRate};
  std::vector<optim::AdamW> optimizers;
  optimizers.emplace_back(shared ? std::vector{slow, fast} : std::vector{slow});
  if (!shared) optimizers.emplace_back(std::vector{fast});
  return optimizers;
}

void save_weights(const nn::Module& encoder, const nn::Module& head, const std::filesystem::path& path) {
  StateDict weights;
  for (const auto& [name, value] : encoder.state_dict()) weights["encoder." + name] = value;
  for (const auto& [name, value] : head.state_dict()) weights["head." + name] = value;
  save_safetensors(weights, path);
}

int train(const Settings& settings) {
  data::DataLoader loader(samples::load_labelled(settings.data, samples::Split::Train).rows(),
                          {.batch_size = settings.batch_size, .shuffle = true, .num_workers = 1});
  training::Accelerator accelerator({.precision = settings.precision,
                                     .accumulation_steps = settings.accumulation,
                                     .seed = settings.seed,
                                     .device = settings.device,
                                     .data_parallel = {.shard_optimizer = settings.shard_optimizer},
                                     .catch_signals = true});
  nn::Sequential encoder(nn::Flatten(), nn::Linear(784, 128), nn::ReLU(), nn::Dropout(0.1),
                         nn::Linear(128, 64), nn::ReLU());
  nn::Linear head(64, 10);
  std::vector<optim::AdamW> optimizers = make_optimizers(encoder, head, settings.shared_optimizer);
  training::JsonLinesTracker log(settings.out);
  training::WandbTracker wandb({.project = settings.wandb});

  accelerator.prepare("encoder", encoder);
  accelerator.prepare("head", head);
  accelerator.prepare("optimizer", optimizers.front());
  if (!settings.shared_optimizer) accelerator.prepare("head_optimizer", optimizers.back());
  accelerator.prepare("loader", loader);
  accelerator.prepare("log", log);
  if (!settings.wandb.empty()) accelerator.prepare("wandb", wandb);
  const std::filesystem::path checkpoints = settings.out / "checkpoints";
  if (settings.resume && accelerator.has_state(checkpoints)) {
    accelerator.load_state(checkpoints);
  } else if (accelerator.is_main_process()) {
    samples::keep_earlier_outputs(settings.out, {"final.safetensors"});
  }
  if (accelerator.steps() > settings.steps)
    throw Error("the saved run is already at step " + std::to_string(accelerator.steps()) +
                "; raise --steps");

  training::ProgressBar progress(settings.steps - accelerator.steps(),
                                 {.file = accelerator.is_main_process() ? stderr : nullptr});
  bool stopped = false;
  while (accelerator.steps() < settings.steps && !stopped) {
    for (const data::Batch& batch : loader) {
      const auto autocast = accelerator.autocast();
      const Tensor code = encoder(samples::to_unit_range(batch[0]));
      const Tensor sparsity = abs(code).sum() / std::max<int64_t>(code.numel(), 1);
      const Tensor loss = cross_entropy(head(code), batch[1]) + 0.01 * sparsity;
      accelerator.backward(loss, {.weight = batch.size()});
      if (!accelerator.sync_gradients()) continue;

      const Tensor encoder_norm = accelerator.clip_grad_norm_(encoder.parameters(), 1.0);
      const Tensor head_norm = accelerator.clip_grad_norm_(head.parameters(), 0.5);
      accelerator.step({optimizers.begin(), optimizers.end()});
      accelerator.log({{"loss", loss}, {"encoder_norm", encoder_norm}, {"head_norm", head_norm}});
      accelerator.save_state(checkpoints);

      progress.set_postfix({{"loss", loss.detach()}});
      progress.update();
      stopped = accelerator.should_stop();
      if (stopped || accelerator.steps() == settings.steps) break;
    }
  }
  progress.close();

  const bool finished = accelerator.steps() == settings.steps;
  if (accelerator.is_main_process() && finished) {
    save_weights(encoder, head, settings.out / "final.safetensors");
    std::cout << "Wrote " << (settings.out / "final.safetensors").string() << std::endl;
  } else if (accelerator.is_main_process()) {
    std::cout << "Stopped after step " << accelerator.steps() << "; continue with --resume" << std::endl;
  }
  accelerator.end_training();
  const int status = finished ? 0 : samples::kStopped;
  wandb.finish(status);
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  samples::Flags flags("two_models", "Trains an encoder and a classifier head on Fashion-MNIST.");
  flags.add("steps", settings.steps, "Optimizer steps, those before a resume included", 1);
  flags.add("accumulation", settings.accumulation, "Micro-batches per step", 1);
  flags.add("batch-size", settings.batch_size, "Per rank and micro-batch", 1);
  flags.add("shared-optimizer", settings.shared_optimizer, "One optimizer with two groups, instead of two");
  flags.add("resume", settings.resume, "Continues from the latest save in --out, if there is one");
  flags.add("shard-optimizer", settings.shard_optimizer, samples::kShardHelp);
  flags.add("precision", settings.precision, "Of the forward and the backward");
  flags.add("device", settings.device, "By default a GPU if there is one");
  flags.add("seed", settings.seed, "Seeds the weights, the data order and dropout");
  flags.add("data", settings.data, "The folder of Fashion-MNIST or MNIST");
  flags.add("out", settings.out, "Receives checkpoints/, metrics.jsonl and final.safetensors");
  flags.add("wandb", settings.wandb, "Also logs to this project of Weights & Biases");
  return flags.run(argc, argv, [&] { return train(settings); });
}
