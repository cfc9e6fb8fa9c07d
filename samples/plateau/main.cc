// Cuts the learning rate when validation accuracy stops rising, on any number of ranks. Rank 0 may validate
// alone, or all ranks may share the work; the rates stay equal either way.

#include <iostream>

#include <lockstep/lockstep.h>

#include "common/fashion.h"
#include "common/flags.h"

using namespace lockstep;

namespace {

struct Settings {
  int64_t epochs = 5;
  std::string validate_on = "all";
  int64_t batch_size = 64;
  bool resume = false;
  bool shard_optimizer = false;
  DType precision = DType::F32;
  std::optional<Device> device;
  int64_t seed = 0;
  std::filesystem::path data = samples::kFashionFolder;
  std::filesystem::path out = "runs/plateau";
  std::string wandb;
};

struct Classifier : nn::Module {
  nn::Conv2d& conv1 = child("conv1", nn::Conv2d(1, 16, 4, {.stride = 2, .padding = 1, .bias = false}));
  nn::BatchNorm2d& bn1 = child("bn1", nn::BatchNorm2d(16));
  nn::Conv2d& conv2 = child("conv2", nn::Conv2d(16, 32, 4, {.stride = 2, .padding = 1, .bias = false}));
  nn::BatchNorm2d& bn2 = child("bn2", nn::BatchNorm2d(32));
  nn::Linear& hidden = child("hidden", nn::Linear(32 * 7 * 7, 64));
  nn::Linear& out = child("out", nn::Linear(64, 10));

  Tensor operator()(const Tensor& pixels) {
    Tensor x = relu(bn1(conv1(samples::to_unit_range(pixels))));
    x = relu(bn2(conv2(x)));
    return out(relu(hidden(x.flatten(1))));
  }
};

/// Over the samples that `loader` gives to the ranks of `group`.
double accuracy(Classifier& model, data::DataLoader& loader, const dist::ProcessGroup& group) {
  const NoGrad no_grad;
  training::Metric correct(group);
  model.eval();
  for (const data::Batch& batch : loader) correct.add(model(batch[0]).argmax(1) == batch[1]);
  model.train();
  return correct.compute();
}

int train(const Settings& settings) {
  const bool on_all = settings.validate_on == "all";
  const samples::Labelled images = samples::load_labelled(settings.data, samples::Split::Train);
  const int64_t kept = images.labels.size(0) * 11 / 12;
  data::DataLoader loader(images.rows(0, kept), {.batch_size = settings.batch_size, .shuffle = true});
  data::DataLoader validation(images.rows(kept), {.batch_size = 250, .sharded = on_all});
  data::DataLoader test(samples::load_labelled(settings.data, samples::Split::Test).rows(),
                        {.batch_size = 250});

  training::Accelerator accelerator({.precision = settings.precision,
                                     .seed = settings.seed,
                                     .device = settings.device,
                                     .data_parallel = {.shard_optimizer = settings.shard_optimizer}});
  Classifier model;
  optim::Adam optimizer(model.parameters(), {.lr = 2e-3});
  optim::ReduceLROnPlateau scheduler(
      optimizer, {.mode = optim::PlateauMode::Max, .factor = 0.2, .patience = 0, .threshold = 0.01});
  training::JsonLinesTracker log(settings.out);
  training::WandbTracker wandb({.project = settings.wandb});

  accelerator.prepare("model", model);
  accelerator.prepare("optimizer", optimizer);
  accelerator.prepare("scheduler", scheduler);
  accelerator.prepare("loader", loader);
  accelerator.prepare("validation", validation);
  accelerator.prepare("test", test);
  accelerator.prepare("log", log);
  if (!settings.wandb.empty()) accelerator.prepare("wandb", wandb);
  const std::filesystem::path checkpoints = settings.out / "checkpoints";
  if (settings.resume && accelerator.has_state(checkpoints)) accelerator.load_state(checkpoints);

  while (loader.epoch() < settings.epochs) {
    const auto autocast = accelerator.autocast();
    for (const data::Batch& batch : loader) {
      accelerator.backward(cross_entropy(model(batch[0]), batch[1]), {.weight = batch.size()});
      accelerator.step(optimizer);
    }

    std::optional<double> metric;
    if (on_all) {
      metric = accuracy(model, validation, accelerator.group());
    } else if (accelerator.is_main_process()) {
      metric = accuracy(model, validation, dist::ProcessGroup());
    }
    scheduler.step(metric);  // on every rank, with a metric or without

    const double test_accuracy = accuracy(model, test, accelerator.group());
    const Tensor rates = accelerator.gather_for_metrics(tensor(optimizer.lr(), {.dtype = DType::F64}));
    if (accelerator.is_main_process()) {
      std::cout << "epoch " << loader.epoch() << ": validation accuracy " << *metric << ", test accuracy "
                << test_accuracy << ", learning rate by rank";
      for (const double rate : rates.to_vector<double>()) std::cout << ' ' << rate;
      std::cout << std::endl;
      accelerator.log(
          {{"validation_accuracy", *metric}, {"test_accuracy", test_accuracy}, {"lr", optimizer.lr()}},
          loader.epoch());
    }
    accelerator.save_state(checkpoints);
  }
  accelerator.end_training();
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  samples::Flags flags("plateau", "Trains a Fashion-MNIST classifier, and cuts its rate on a plateau.");
  flags.add("epochs", settings.epochs, "Those before a resume included", 1);
  flags.add("validate-on", settings.validate_on, "Which ranks validate", {"rank0", "all"});
  flags.add("batch-size", settings.batch_size, "Per rank", 1);
  flags.add("resume", settings.resume, "Continues from the latest save in --out, if there is one");
  flags.add("shard-optimizer", settings.shard_optimizer, samples::kShardHelp);
  flags.add("precision", settings.precision, "Of the forward and the backward");
  flags.add("device", settings.device, "By default a GPU if there is one");
  flags.add("seed", settings.seed, "Seeds the weights and the data order");
  flags.add("data", settings.data, "The folder of Fashion-MNIST or MNIST");
  flags.add("out", settings.out, "Receives checkpoints/ and metrics.jsonl");
  flags.add("wandb", settings.wandb, "Also logs to this project of Weights & Biases");
  return flags.run(argc, argv, [&] { return train(settings); });
}
