#include "common/commands.h"

#include <iomanip>
#include <iostream>

#include "common/fail.h"

namespace samples {

using namespace lockstep;

int run_command(int argc, char** argv, const std::string& program, const std::string& usage,
                const std::vector<Command>& commands) {
  const std::string given = argc > 1 ? argv[1] : "";
  std::string names;
  for (const auto& [name, command] : commands) {
    if (name == given) return command(argc - 1, argv + 1);
    names += joined(names.empty() ? "" : name == commands.back().first ? " or " : ", ", name);
  }
  if (given == "--version") {
    print_version(program);
  } else if (given == "--help" || given == "-h") {
    std::cout << usage << "Each command lists its options with --help.\n";
  } else {
    std::cerr << program << ": the first argument must be " << names << "; see --help\n";
    return 1;
  }
  return 0;
}

void require(const char* flag, const std::filesystem::path& value) {
  if (value.empty()) fail(flag, " is required; see --help");
}

void add_model_flags(Flags& flags, std::filesystem::path& model, training::AcceleratorOptions& options) {
  flags.add("model", model, "A Hugging Face folder, such as scripts/download-model makes");
  flags.add("precision", options.precision, "Prefer bf16 to fp16, in which pretrained models often overflow");
  flags.add("device", options.device, "By default a GPU if there is one");
}

TrainCommand::TrainCommand(Flags& flags, const std::string& noun, const std::string& default_lr,
                           int64_t batch_size)
    : settings{.batch_size = batch_size, .stop_on_signal = true, .report = &std::cout} {
  add_model_flags(flags, settings.model, options);
  flags.add("out", settings.out, "Receives the model, checkpoints and logs");
  flags.add("resume", settings.resume, "Continue from the newest checkpoint in --out, if there is one");
  flags.add("steps", settings.steps, "In all, those before --resume included", 1);
  flags.add("batch-size", settings.batch_size, "The " + noun + " per rank and micro-batch", 1);
  flags.add("accumulation", options.accumulation_steps, "Micro-batches per step", 1);
  flags.add("optimizer", settings.optimizer, "Adafactor needs far less memory", {"adamw", "adafactor"});
  flags.add("shard-optimizer", options.data_parallel.shard_optimizer, kShardHelp);
  flags.add("lr", settings.lr, "By default " + default_lr);
  flags.add("warmup-steps", settings.warmup_steps, "The rate rises linearly over these");
  flags.add("max-grad-norm", settings.max_grad_norm, "Gradients are clipped to this norm");
  flags.add("held-out", settings.held_out,
            "The " + noun + " kept for validation; by default a tenth, at most 256");
  flags.add("eval-every", settings.eval_every, "Steps between validations", 1);
  flags.add("save-every", settings.save_every, "Steps between checkpoints", 1);
  flags.add("seed", seed_, "Seeds the order of the " + noun + ", new weights and all else that is random");
  flags.add("wandb", project_, "Also logs to this project of Weights & Biases");
}

int TrainCommand::run(const std::function<RunResult(training::Accelerator&)>& train) {
  require("--out", settings.out);
  options.seed = seed_;
  training::JsonLinesTracker json_lines(settings.out / "logs");
  training::TensorBoardTracker tensorboard(settings.out / "logs");
  training::WandbTracker wandb({.project = project_});
  training::Accelerator accelerator(options);
  accelerator.prepare("json_lines", json_lines);
  accelerator.prepare("tensorboard", tensorboard);
  if (!project_.empty()) accelerator.prepare("wandb", wandb);
  const int status = train(accelerator).interrupted ? kStopped : 0;
  wandb.finish(status);
  return status;
}

void print_score(const training::Accelerator& accelerator, const std::string& summary, double loss) {
  if (accelerator.is_main_process())
    std::cout << summary << '\n' << std::fixed << std::setprecision(6) << loss << std::endl;
  if (!std::cout) fail("cannot write to standard output");
}

}  // namespace samples
