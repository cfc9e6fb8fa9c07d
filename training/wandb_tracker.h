#pragma once

#include <chrono>
#include <filesystem>

#include <lockstep/training/tracker.h>

namespace lockstep::detail {
class WandbLink;
}

namespace lockstep::training {

/// What is left empty comes from the `WANDB_*` variables, or else is W&B's default. The API key comes from
/// `WANDB_API_KEY` or from `wandb login`.
struct WandbOptions {
  std::string project = {};
  std::string entity = {};
  std::string name = {};
  std::string group = {};
  std::vector<std::string> tags = {};
  /// "online", "offline" or "disabled".
  std::string mode = {};
  /// An interpreter that has the `wandb` package. A name without a slash is looked up in the `PATH`.
  std::filesystem::path python = "python3";
  /// The longest that `start` waits.
  std::chrono::duration<double> start_timeout = std::chrono::seconds(120);
  /// The longest that `finish` waits. A process that takes no record for this long is reported as stalled.
  std::chrono::duration<double> finish_timeout = std::chrono::seconds(20);
};

/// Sends a run to Weights & Biases as it goes on, through a Python process that calls the `wandb` package.
/// Once that has started, W&B can neither block nor fail a call: what it does not take is counted as lost.
/// The step is logged as `global_step`. The state is the run's id, so a resumed run continues in W&B too.
class WandbTracker final : public Tracker {
 public:
  explicit WandbTracker(WandbOptions options = {});
  WandbTracker(const WandbTracker&) = delete;
  WandbTracker& operator=(const WandbTracker&) = delete;
  /// Calls `finish`, with 1 if an exception is ending the tracker and else with 0.
  ~WandbTracker() override;

  /// Starts the process, and throws if the interpreter, the package or the login is missing. It makes no run
  /// yet. `Accelerator::prepare` calls it on rank 0, and otherwise the first record does.
  void start();
  /// Ends the run and the process, and returns how many records were lost. W&B shows a run as failed unless
  /// its exit code is 0. Logging afterwards is an error.
  int64_t finish(int exit_code = 0);

  void log(int64_t step, const std::map<std::string, double>& values) override;
  void log_image(int64_t step, const std::string& name, const Tensor& image) override;
  void log_text(int64_t step, const std::string& name, const std::string& text) override;
  void log_config(const Config& config) override;
  StateDict state_dict() override;
  void load_state_dict(const StateDict& state) override;

 private:
  std::string message(const char* kind, Config fields, const Config& entries) const;
  void send(std::string record);

  WandbOptions options_;
  std::string run_id_;
  bool resumed_ = false;
  int exceptions_;               ///< that were in flight when it was made
  std::optional<int64_t> lost_;  ///< set by `finish`
  std::unique_ptr<detail::WandbLink> link_;
};

}  // namespace lockstep::training
