// The command lines of the samples with pretrained models.
#pragma once

#include "common/fine_tune.h"
#include "common/flags.h"

namespace samples {

using Command = std::pair<std::string, int (*)(int argc, char** argv)>;

/// All of `main`, for a program whose first argument names one of `commands`.
int run_command(int argc, char** argv, const std::string& program, const std::string& usage,
                const std::vector<Command>& commands);

/// Refuses a flag that was not given.
void require(const char* flag, const std::filesystem::path& value);

/// Adds --model, --precision and --device.
void add_model_flags(Flags& flags, std::filesystem::path& model,
                     lockstep::training::AcceleratorOptions& options);

/// The flags of a `train` command, and the trackers that they ask for.
class TrainCommand {
 public:
  /// `noun` is the task's, and `default_lr` says what --lr is by default.
  TrainCommand(Flags& flags, const std::string& noun, const std::string& default_lr, int64_t batch_size = 8);

  /// Calls `train`, and returns the exit status.
  int run(const std::function<RunResult(lockstep::training::Accelerator&)>& train);

  RunSettings settings;
  lockstep::training::AcceleratorOptions options = {.catch_signals = true};

 private:
  int64_t seed_ = 0;
  std::string project_;
};

/// Rank 0 prints `summary`, and then the loss alone on the last line.
void print_score(const lockstep::training::Accelerator& accelerator, const std::string& summary, double loss);

}  // namespace samples
