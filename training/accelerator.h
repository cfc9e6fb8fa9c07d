#pragma once

#include <filesystem>

#include <lockstep/amp/autocast.h>
#include <lockstep/amp/grad_scaler.h>
#include <lockstep/core/random.h>
#include <lockstep/data/loader.h>
#include <lockstep/dist/data_parallel.h>
#include <lockstep/training/tracker.h>

namespace lockstep::detail {
class AcceleratorImpl;

template <class T>
concept Stateful = requires(T& object) { object.load_state_dict(StateDict(object.state_dict())); };
}  // namespace lockstep::detail

namespace lockstep::training {

struct AcceleratorOptions {
  /// F32, BF16, or F16, which brings loss scaling.
  DType precision = DType::F32;
  /// Backward calls per step.
  int64_t accumulation_steps = 1;
  /// Seeds the generator that this thread draws from while the accelerator lives, differently on each rank,
  /// and the loaders that have no seed.
  std::optional<uint64_t> seed = {};
  /// Unset: the GPU of the local rank if there are GPUs, and else the CPU.
  std::optional<Device> device = {};
  /// Unset: `dist::init_process_group()`.
  std::optional<dist::ProcessGroup> group = {};
  dist::DataParallelOptions data_parallel = {};
  amp::GradScalerOptions scaler = {};
  /// Makes SIGTERM and Ctrl-C set `should_stop()` instead of ending the process.
  bool catch_signals = false;
};

struct SaveOptions {
  /// Saves to keep in the folder, this one included.
  int64_t keep = 2;
};

/// Runs one training loop on a CPU, a GPU or many machines. It has no global state, so any number can exist.
class Accelerator {
 public:
  /// Collective.
  explicit Accelerator(const AcceleratorOptions& options = {});
  Accelerator(const Accelerator&) = delete;
  Accelerator& operator=(const Accelerator&) = delete;
  ~Accelerator();

  Device device() const;
  const dist::ProcessGroup& group() const;
  int process_index() const { return group().rank(); }
  int num_processes() const { return group().world_size(); }
  bool is_main_process() const { return process_index() == 0; }

  // `prepare` takes things in any order. The name keys the checkpoint, and the object must stay in place for
  // as long as the accelerator uses it.

  /// Collective: moves the model to the device, and keeps it equal on all ranks.
  void prepare(const std::string& name, nn::Module& model);
  void prepare(const std::string& name, optim::Optimizer& optimizer);
  /// Shards it, and sends its batches to the device.
  void prepare(const std::string& name, data::DataLoader& loader);
  /// Makes it receive what is logged.
  void prepare(const std::string& name, Tracker& tracker);
  /// Each rank's position is saved.
  void prepare(const std::string& name, Generator& generator);
  // The user's own state. Checkpoints keep rank 0's.
  void prepare(const std::string& name, int64_t& value);
  void prepare(const std::string& name, double& value);
  void prepare(const std::string& name, std::string& value);
  void prepare(const std::string& name, Tensor& value);
  /// Anything else with `state_dict` and `load_state_dict`, such as a `ReduceLROnPlateau`.
  template <detail::Stateful T>
    requires(!std::derived_from<T, nn::Module> && !std::derived_from<T, optim::Optimizer> &&
             !std::derived_from<T, Tracker>)
  void prepare(const std::string& name, T& object) {
    prepare_state(
        name, [&object] { return StateDict(object.state_dict()); },
        [&object](const StateDict& state) { object.load_state_dict(state); });
  }

  /// Run each forward in this scope. It also takes the thread's generator back from another accelerator.
  amp::Autocast autocast() const;
  /// Call it once per micro-batch, on every rank. The weight defaults to 1. The call that fills the window is
  /// collective, and `{.sync = true}` fills it early; one more before `step` or `zero_grad` is an error.
  void backward(const Tensor& loss, const BackwardOptions& options = {});
  /// `GradScaler::grad`.
  std::vector<Tensor> grad(const Tensor& output, const std::vector<Tensor>& inputs,
                           const GradOptions& options = {});
  Tensor grad(const Tensor& output, const Tensor& input, const GradOptions& options = {}) {
    return grad(output, std::vector{input}, options)[0];
  }
  /// Whether the last backward filled its window, or was for the last batch of a prepared loader's epoch.
  bool sync_gradients() const;
  /// Collective. Like `step`, it is an error unless `sync_gradients()`.
  Tensor clip_grad_norm_(const std::vector<Tensor>& params, double max_norm);
  /// Collective: all step or all skip. It ends the window and clears every prepared gradient, stepped or not.
  optim::StepResult step(const std::vector<std::reference_wrapper<optim::Optimizer>>& optimizers);
  template <class... More>
  optim::StepResult step(optim::Optimizer& first, More&... more) {
    return step(std::vector<std::reference_wrapper<optim::Optimizer>>{first, more...});
  }
  /// Drops the window and its gradients without a step.
  void zero_grad();
  /// Calls of `step` so far, skipped ones included. Checkpoints keep it.
  int64_t steps() const;
  /// The present loss scale, 1 without fp16. It is a tensor, so that logging it does not wait for the device.
  Tensor loss_scale() const;

  /// Collective: the ranks' tensors joined along their first dimension, whose sizes may differ.
  Tensor gather_for_metrics(const Tensor& tensor) const;
  /// Collective.
  void wait_for_everyone(std::optional<dist::Seconds> timeout = {}) const;
  /// Collective: whether any rank has had SIGTERM or Ctrl-C. Needs `catch_signals`.
  bool should_stop() const;

  // Any rank may log, and rank 0's calls are written. `step` defaults to `steps()`.

  /// Numbers or one-element tensors, which are read without stalling the device.
  void log(const std::map<std::string, TensorOrScalar>& values, std::optional<int64_t> step = {});
  void log_image(const std::string& name, const Tensor& image, std::optional<int64_t> step = {});
  void log_text(const std::string& name, const std::string& text, std::optional<int64_t> step = {});
  void log_config(const Config& config);
  /// Collective: writes out all that was logged, raises any error that the last steps left pending, and lets
  /// other runs save into this one's folders.
  void end_training();

  /// Collective: adds a save of all that was prepared to `folder`, and returns its path. Another run's saves
  /// there move to `previous-N`. An error in mid-window, and while another run is saving into `folder`.
  std::filesystem::path save_state(const std::filesystem::path& folder, const SaveOptions& options = {});
  /// Collective, after every `prepare`: loads the newest intact save in `folder`, or the save that it is.
  /// Missing or extra state is an error. The save's learning rates and frozen parts replace the program's,
  /// and a line on stderr names those that differ.
  void load_state(const std::filesystem::path& folder);
  /// Collective: whether there is a save for `load_state` to try.
  bool has_state(const std::filesystem::path& folder) const;

 private:
  void prepare_state(const std::string& name, std::function<StateDict()> save,
                     std::function<void(const StateDict&)> load);

  std::unique_ptr<detail::AcceleratorImpl> impl_;
};

}  // namespace lockstep::training
