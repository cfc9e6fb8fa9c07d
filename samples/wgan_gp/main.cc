// Trains WGAN-GP on Fashion-MNIST. The models and the iteration are in wgan.h.

#include <iostream>

#include <lockstep/lockstep.h>

#include "common/fashion.h"
#include "common/flags.h"
#include "common/outputs.h"
#include "wgan.h"

using namespace lockstep;

namespace {

struct Settings {
  int64_t iterations = 300;
  int64_t save_every = 50;
  bool resume = false;
  bool shard_optimizer = false;
  std::optional<DType> precision;
  std::optional<Device> device;
  int64_t seed = 0;
  std::filesystem::path data = samples::kFashionFolder;
  std::filesystem::path out = "runs/wgan_gp";
  std::string wandb;
};

/// Before training, so that none is wasted.
void check_outputs(const std::filesystem::path& folder) {
  create_directories(folder);
  for (const char* name : {"samples.png", "generator.safetensors"}) {
    if (exists(folder / name) && !is_regular_file(folder / name))
      throw Error("cannot write '" + (folder / name).string() + "': it exists and is not a regular file");
  }
}

/// Images in [0, 1], always from the same noise, which is not taken from training's random stream.
Tensor preview(wgan::Trainer& trainer) {
  const GeneratorGuard fixed_noise(Generator(0));
  trainer.generator.eval();
  Tensor images = (trainer.generate() + 1) / 2;
  trainer.generator.train();
  return images;
}

int train(const Settings& settings) {
  const Tensor images = samples::load_images(settings.data, samples::Split::Train);
  check_outputs(settings.out);
  const bool on_gpu = settings.device ? settings.device->is_cuda() : cuda_device_count() > 0;
  const DType precision = settings.precision.value_or(on_gpu ? DType::F16 : DType::F32);
  training::Accelerator accelerator({.precision = precision,
                                     .seed = settings.seed,
                                     .device = settings.device,
                                     .data_parallel = {.shard_optimizer = settings.shard_optimizer},
                                     .catch_signals = true});
  const bool is_main = accelerator.is_main_process();

  wgan::Trainer trainer(accelerator, images);
  training::JsonLinesTracker lines(settings.out);
  training::TensorBoardTracker board(settings.out / "tensorboard");
  training::WandbTracker wandb({.project = settings.wandb});
  accelerator.prepare("lines", lines);
  accelerator.prepare("board", board);
  if (!settings.wandb.empty()) accelerator.prepare("wandb", wandb);
  const std::filesystem::path checkpoints = settings.out / "checkpoints";
  if (settings.resume && accelerator.has_state(checkpoints)) {
    accelerator.load_state(checkpoints);
  } else if (is_main) {
    samples::keep_earlier_outputs(settings.out, {"generator.safetensors", "samples.png"});
  }

  if (is_main) {
    std::cout << "Training on " << images.size(0) << " images, on " << accelerator.device() << " in "
              << precision << ". Ctrl-C stops early and saves." << std::endl;
  }
  training::ProgressBar progress(std::max<int64_t>(settings.iterations - trainer.iterations(), 0),
                                 {.file = is_main ? stderr : nullptr});
  for (bool done = trainer.iterations() >= settings.iterations; !done;) {
    const wgan::Metrics metrics = trainer.iterate();
    const int64_t iteration = trainer.iterations();
    accelerator.log({{"critic_loss", metrics.critic_loss},
                     {"generator_loss", metrics.generator_loss},
                     {"penalty", metrics.penalty},
                     {"loss_scale", metrics.loss_scale},
                     {"skips", metrics.skips}},
                    iteration);
    done = accelerator.should_stop() || iteration == settings.iterations;
    if (done || iteration % settings.save_every == 0) {
      if (is_main) accelerator.log_image("samples", preview(trainer), iteration);
      accelerator.save_state(checkpoints);
    }
    progress.set_postfix({{"D", metrics.critic_loss},
                          {"G", metrics.generator_loss},
                          {"scale", metrics.loss_scale},
                          {"skips", metrics.skips}});
    progress.update();
  }
  progress.close();

  if (is_main) {
    save_safetensors(trainer.generator.state_dict(), settings.out / "generator.safetensors");
    data::save_image(preview(trainer), settings.out / "samples.png");
    std::cout << "Wrote samples.png, generator.safetensors and the logs to " << settings.out.string()
              << std::endl;
  }
  accelerator.end_training();
  const int status = trainer.iterations() < settings.iterations ? samples::kStopped : 0;
  wandb.finish(status);
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  samples::Flags flags("wgan_gp", "Trains WGAN-GP on Fashion-MNIST or MNIST.");
  flags.add("iterations", settings.iterations, "Each is five critic steps and one generator step", 1);
  flags.add("save-every", settings.save_every, "Iterations between checkpoints, and between logged images",
            1);
  flags.add("resume", settings.resume, "Continues from the latest save in --out, if there is one");
  flags.add("shard-optimizer", settings.shard_optimizer, samples::kShardHelp);
  flags.add("precision", settings.precision, "By default fp16 on a GPU and fp32 on a CPU");
  flags.add("device", settings.device, "By default a GPU if there is one");
  flags.add("seed", settings.seed, "Seeds the weights, the batches and the noise");
  flags.add("data", settings.data, "Holds train-images-idx3-ubyte, gzipped or not");
  flags.add("out", settings.out, "Receives samples.png, generator.safetensors, checkpoints and the logs");
  flags.add("wandb", settings.wandb, "Also logs to this project of Weights & Biases");
  return flags.run(argc, argv, [&] { return train(settings); });
}
