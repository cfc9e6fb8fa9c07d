#include <algorithm>
#include <cstdlib>

#include <lockstep/core/capture/captured_step.h>
#include <lockstep/core/joining.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/data/loading/loader.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/optim/step/clip.h>
#include <lockstep/optim/step/optimizer_impl.h>
#include <lockstep/training/accelerator/accumulation_window.h>
#include <lockstep/training/accelerator/loader_positions.h>
#include <lockstep/training/accelerator/random_stream.h>
#include <lockstep/training/accelerator/stop_signals.h>
#include <lockstep/training/saves/save_folder.h>
#include <lockstep/training/saves/save_state.h>
#include <lockstep/training/tracking/log_queue.h>

namespace lockstep::detail {
namespace {

using training::AcceleratorOptions;

AcceleratorOptions validated(const AcceleratorOptions& options) {
  if (options.precision != DType::F32 && options.precision != DType::F16 && options.precision != DType::BF16)
    fail("Accelerator: the precision must be f32, f16 or bf16, got ", options.precision);
  if (options.accumulation_steps < 1)
    fail("Accelerator: accumulation_steps must be at least 1, got ", options.accumulation_steps);
  return options;
}

Device default_device(const dist::ProcessGroup& group) {
  const int count = cuda_device_count();
  // `best` says why there is no GPU, which once per job is enough.
  if (count == 0) return group.rank() == 0 ? Device::best() : Device::cpu();
  if (group.local_rank() < count) return Device::cuda(group.local_rank());
  // A scheduler may show each rank only its own GPU.
  if (count == 1 && std::getenv("CUDA_VISIBLE_DEVICES") != nullptr) return Device::cuda();
  fail("Accelerator: local rank ", group.local_rank(), " has no GPU, since this machine has ", count,
       "; start fewer ranks on it, or set the device option");
}

amp::GradScalerOptions scaler_options(const AcceleratorOptions& options) {
  amp::GradScalerOptions scaler = options.scaler;
  scaler.enabled = scaler.enabled && options.precision == DType::F16;
  return scaler;
}

/// Collective: refuses options that differ between ranks, and returns the seed of rank 0.
std::optional<uint64_t> agree_on(const AcceleratorOptions& options, const dist::ProcessGroup& group,
                                 Device device) {
  const amp::GradScalerOptions scaler = scaler_options(options);
  std::string action = concat("Accelerator on ", device.is_cuda() ? "cuda" : "cpu", " in ", options.precision,
                              " with accumulation_steps ", options.accumulation_steps);
  if (scaler.enabled)
    action +=
        concat(", init_scale ", exactly(scaler.init_scale), ", growth_interval ", scaler.growth_interval);
  const Merge keep_lower = [](const std::string& lower, const std::string& /*higher*/) { return lower; };
  const Answers seeds =
      group.impl().agree(action, options.seed ? std::to_string(*options.seed) : "", keep_lower);
  const std::string& seed = payload_of(seeds, 0);
  return seed.empty() ? std::optional<uint64_t>() : std::stoull(seed);
}

}  // namespace

/// Its destructor touches nothing that was prepared, which is usually declared later and so ends first.
class AcceleratorImpl {
 public:
  explicit AcceleratorImpl(const AcceleratorOptions& given)
      : options(validated(given)),
        scaler(scaler_options(options)),
        group(options.group ? *options.group : dist::init_process_group()),
        device(options.device ? *options.device : default_device(group)),
        data_seed(agree_on(options, group, device)),
        reducer(reducer_for(group)),
        random(options.seed, group.rank()),
        window(options.accumulation_steps, state_of(scaler), reducer.get()) {
    if (options.catch_signals) signals.emplace();
  }

  void add(const std::string& name, PreparedObject object) {
    kernels::refuse_in_capture("prepare");
    check_new(prepared, name, object);
    prepared.emplace(name, std::move(object));
    ++revision;
  }

  bool is_on_last_batch() const {
    bool is_last = false;
    for_each_prepared<data::DataLoader>(prepared, [&](const std::string& /*name*/, const auto& loader) {
      is_last = is_last || detail::is_on_last_batch(loader);
    });
    return is_last;
  }

  std::string name_of(const optim::Optimizer& optimizer) const {
    for (const auto& [name, object] : prepared) {
      const auto* found = std::get_if<optim::Optimizer*>(&object);
      if (found != nullptr && *found == &optimizer) return name;
    }
    fail(
        "step: an optimizer was not prepared by this accelerator, or has moved since, so checkpoints would "
        "lack its state; call prepare(name, optimizer) first");
  }

  /// Collective: refuses a step that would train on nothing, or on the wrong samples.
  void check_step() const {
    if (!reducer) return AccumulationWindow::check_differentiated(window.losses());
    // A payload is one character for the losses, of which the highest counts, and then the positions.
    const Merge merge = [](const std::string& a, const std::string& b) {
      return a.compare(1, a.npos, b, 1) == 0 ? std::optional(std::max(a, b)) : std::nullopt;
    };
    Answers all =
        reducer->agree("the accelerator's step", window.losses() + positions.describe(prepared), merge);
    AccumulationWindow::check_differentiated(std::ranges::max(all, {}, &Answer::payload).payload.front());
    for (Answer& answer : all) answer.payload.erase(0, 1);
    LoaderPositions::compare(all);
  }

  /// Ends the window, and notes which optimizers that were not `stepped` lose gradients by it.
  void end_window(const std::vector<std::string>& stepped) {
    discarded.clear();
    for_each_prepared<optim::Optimizer>(prepared, [&](const std::string& name, const auto& optimizer) {
      if (!stepped.empty() && std::ranges::find(stepped, name) == stepped.end() &&
          std::ranges::any_of(impl_of(optimizer).leaves(), &Leaf::has_grad)) {
        discarded[name] = stepped.front();
      }
    });
    window.end();
  }

  int64_t log_step(const char* op, std::optional<int64_t> step) const {
    kernels::refuse_in_capture(op);
    if (step && *step < 0) fail(op, ": the step cannot be negative, got ", *step);
    return step.value_or(steps);
  }

  RunState run() { return {group, device, prepared, steps, scaler, random.generator(), logs}; }

  const AcceleratorOptions options;
  amp::GradScaler scaler;
  const dist::ProcessGroup group;
  const Device device;
  const std::optional<uint64_t> data_seed;
  const std::shared_ptr<Reducer> reducer;
  RandomStream random;
  std::vector<dist::DataParallel> replicas;
  AccumulationWindow window;
  Prepared prepared;
  LoaderPositions positions;
  SaveFolders save_folders;
  LogQueue logs;
  std::optional<StopSignals> signals;
  int64_t steps = 0;
  /// The optimizers whose gradients the last step cleared unused, and one that it was for.
  std::map<std::string, std::string> discarded;
  int64_t revision = 0;  ///< counts `prepare` and `load_state`
  HookOwner hook_owner;
};

namespace {

/// The accumulation windows in a captured function.
class WindowHook final : public ReplayHook {
 public:
  explicit WindowHook(AcceleratorImpl& owner)
      : owner_(owner),
        revision_(owner.revision),
        first_step_(owner.steps),
        was_empty_(owner.window.is_empty()),
        ended_early_(ends_early()) {}

  void finish() override {
    steps_ = owner_.steps - first_step_;
    discarded_ = owner_.discarded;
  }

  void undo() override {
    owner_.steps = first_step_;
    owner_.end_window({});
  }

  std::string left_open() const override {
    return owner_.window.is_empty()
               ? ""
               : "it ends in mid-window; let the function reach the accelerator's step()";
  }

  std::string change() const override {
    if (owner_.revision != revision_) return "something was prepared or loaded";
    if (!was_empty_ || !owner_.window.is_empty()) return "an accumulation window was open before the call";
    return ends_early() == ended_early_ ? "" : "an epoch's last batch cut a window short";
  }

  void after_replay() override {
    owner_.steps += steps_;
    owner_.discarded = discarded_;
  }

  void poll() override {
    for (int64_t i = 0; i < steps_; ++i) owner_.logs.count_step();
  }

 private:
  bool ends_early() const { return owner_.options.accumulation_steps > 1 && owner_.is_on_last_batch(); }

  AcceleratorImpl& owner_;
  int64_t revision_;
  int64_t first_step_;
  bool was_empty_;
  bool ended_early_;
  int64_t steps_ = 0;
  std::map<std::string, std::string> discarded_;
};

/// Goes before `op` reads or changes the window.
void note_window(const char* op, AcceleratorImpl& impl) {
  if (step_in_capture == nullptr) return;
  if (impl.group.world_size() > 1) refuse_ranks_in_capture(op);
  step_in_capture->hook<WindowHook>(impl.hook_owner, impl);
}

}  // namespace

}  // namespace lockstep::detail

namespace lockstep::training {

using namespace detail;

Accelerator::Accelerator(const AcceleratorOptions& options)
    : impl_(std::make_unique<AcceleratorImpl>(options)) {}
Accelerator::~Accelerator() = default;

Device Accelerator::device() const { return impl_->device; }
const dist::ProcessGroup& Accelerator::group() const { return impl_->group; }

void Accelerator::prepare(const std::string& name, nn::Module& model) {
  kernels::refuse_in_capture("prepare");
  group().impl().run_on_all(concat("prepare of the model '", name, "'"), [&] {
    check_new(impl_->prepared, name, &model);
    impl_->window.check_empty("prepare");
    model.to(device());
  });
  impl_->replicas.emplace_back(model, group(), impl_->options.data_parallel);
  impl_->add(name, &model);
  impl_->window.add(model.parameters());
}

void Accelerator::prepare(const std::string& name, optim::Optimizer& optimizer) {
  const std::vector<Tensor> parameters = impl_of(optimizer).parameters();
  impl_->window.check_empty("prepare");
  impl_->add(name, &optimizer);
  impl_->window.add(parameters);
}

void Accelerator::prepare(const std::string& name, data::DataLoader& loader) {
  check_new(impl_->prepared, name, &loader);
  const uint64_t seed_before = seed_of(loader);
  if (impl_->data_seed) set_default_seed(loader, *impl_->data_seed);
  try {
    loader.shard(group());
  } catch (const Error&) {
    set_default_seed(loader, seed_before);
    throw;
  }
  loader.to(device());
  impl_->add(name, &loader);
}

void Accelerator::prepare(const std::string& name, Tracker& tracker) {
  impl_->add(name, &tracker);
  try {
    if (is_main_process()) impl_->logs.add_tracker(tracker);
  } catch (...) {
    impl_->prepared.erase(name);  // it could not start, and the caller may go on without it
    throw;
  }
}

void Accelerator::prepare(const std::string& name, Generator& generator) { impl_->add(name, &generator); }
void Accelerator::prepare(const std::string& name, int64_t& value) {
  impl_->add(name, state_of_value(value));
}
void Accelerator::prepare(const std::string& name, double& value) { impl_->add(name, state_of_value(value)); }
void Accelerator::prepare(const std::string& name, std::string& value) {
  impl_->add(name, state_of_value(value));
}
void Accelerator::prepare(const std::string& name, Tensor& value) { impl_->add(name, &value); }

void Accelerator::prepare_state(const std::string& name, std::function<StateDict()> save,
                                std::function<void(const StateDict&)> load) {
  impl_->add(name, CustomState{std::move(save), std::move(load)});
}

amp::Autocast Accelerator::autocast() const {
  impl_->random.activate();
  return amp::Autocast(impl_->options.precision);
}

void Accelerator::backward(const Tensor& loss, const BackwardOptions& options) {
  note_window("backward", *impl_);
  impl_->window.backward(loss, options, impl_->is_on_last_batch());
}

std::vector<Tensor> Accelerator::grad(const Tensor& output, const std::vector<Tensor>& inputs,
                                      const GradOptions& options) {
  return impl_->scaler.grad(output, inputs, options);
}

bool Accelerator::sync_gradients() const {
  note_window("sync_gradients", *impl_);
  return impl_->window.is_full();
}

Tensor Accelerator::clip_grad_norm_(const std::vector<Tensor>& params, double max_norm) {
  if (impl_->window.is_empty() && !impl_->discarded.empty()) {
    fail("clip_grad_norm_: the step of '", impl_->discarded.begin()->second,
         "' has just discarded all gradients; clip first, and then step the optimizers in one call");
  }
  impl_->window.check_full("clip_grad_norm_");
  return clip_gradients(params, max_norm, impl_->reducer.get());
}

optim::StepResult Accelerator::step(const std::vector<std::reference_wrapper<optim::Optimizer>>& optimizers) {
  if (optimizers.empty()) fail("step: the list of optimizers is empty");
  note_window("step", *impl_);
  std::vector<std::string> names;
  std::vector<OptimizerImpl*> impls;
  for (const optim::Optimizer& optimizer : optimizers) {
    const std::string name = impl_->name_of(optimizer);
    if (std::ranges::find(names, name) != names.end()) fail("step: '", name, "' is listed twice");
    if (impl_->window.is_empty() && impl_->discarded.contains(name)) {
      fail("step: the gradients of '", name, "' were just discarded by the step of '", impl_->discarded[name],
           "'; optimizers that share a backward go in one call, as in step(a, b)");
    }
    names.push_back(name);
    impls.push_back(&impl_of(optimizer));
  }
  impl_->window.check_full("step");
  impl_->check_step();

  optim::StepResult result;
  try {
    result = OptimizerImpl::step(impls, impl_->reducer.get());
  } catch (const dist::MismatchError&) {
    throw;  // nothing has happened, so the step can be tried again
  } catch (const OutOfMemoryError&) {
    throw;  // likewise
  } catch (...) {
    impl_->end_window({});  // the error may be an earlier step's, raised after this one was applied
    throw;
  }
  impl_->end_window(names);
  if (impl_->reducer) impl_->positions.note_step(impl_->prepared);
  ++impl_->steps;
  if (step_in_capture == nullptr) impl_->logs.count_step();
  return result;
}

void Accelerator::zero_grad() {
  note_window("zero_grad", *impl_);
  impl_->window.discard();
  impl_->end_window({});
}

int64_t Accelerator::steps() const {
  kernels::refuse_in_capture("steps");
  return impl_->steps;
}

Tensor Accelerator::loss_scale() const {
  const auto& state = state_of(impl_->scaler);
  return state ? state->shown().scale.clone() : tensor(1.0F);
}

Tensor Accelerator::gather_for_metrics(const Tensor& tensor) const {
  return cat(group().all_gather(tensor.dim() == 0 ? tensor.detach().unsqueeze(0) : tensor.detach()));
}

void Accelerator::wait_for_everyone(std::optional<dist::Seconds> timeout) const { group().barrier(timeout); }

bool Accelerator::should_stop() const {
  kernels::refuse_in_capture("should_stop");
  if (!impl_->signals) fail("should_stop: signals are not being caught; set the option catch_signals");
  const Merge any = [](const std::string& a, const std::string& b) { return std::max(a, b); };
  const Answers stops = group().impl().agree("should_stop", impl_->signals->received() ? "stop" : "", any);
  return !payload_of(stops, 0).empty();
}

void Accelerator::log(const std::map<std::string, TensorOrScalar>& values, std::optional<int64_t> step) {
  for (const auto& [name, value] : values) {
    if (!value.defined()) fail("log: '", name, "' is an undefined tensor");
    if (!value.is_scalar() && value.tensor().numel() != 1)
      fail("log: '", name, "' has shape ", value.tensor().shape(), "; reduce it to one element");
  }
  impl_->logs.log(impl_->log_step("log", step), values);
}

void Accelerator::log_image(const std::string& name, const Tensor& image, std::optional<int64_t> step) {
  if (!image.defined()) fail("log_image: '", name, "' is an undefined tensor");
  if (image.dim() < 2 || image.dim() > 4)
    fail("log_image: '", name, "' must be [N, C, H, W], [C, H, W] or [H, W], got ", image.shape());
  impl_->logs.log_image(impl_->log_step("log_image", step), name, image);
}

void Accelerator::log_text(const std::string& name, const std::string& text, std::optional<int64_t> step) {
  impl_->logs.log_text(impl_->log_step("log_text", step), name, text);
}

void Accelerator::log_config(const Config& config) { impl_->logs.log_config(config); }

void Accelerator::end_training() {
  kernels::refuse_in_capture("end_training");
  impl_->save_folders.unlock();
  group().impl().run_on_all("end_training", [&] {
    impl_->logs.flush();
    // A GPU's last steps have not been checked for errors yet.
    for_each_prepared<optim::Optimizer>(
        impl_->prepared,
        [](const std::string& /*name*/, const auto& optimizer) { impl_of(optimizer).read_status(); });
  });
}

std::filesystem::path Accelerator::save_state(const std::filesystem::path& folder,
                                              const SaveOptions& options) {
  kernels::refuse_in_capture("save_state");
  group().impl().run_on_all("save_state", [&] {
    if (options.keep < 1) fail("save_state: keep must be at least 1, got ", options.keep);
    impl_->window.check_empty("save_state");
  });
  return save_run(impl_->run(), impl_->save_folders, folder, options.keep);
}

void Accelerator::load_state(const std::filesystem::path& folder) {
  kernels::refuse_in_capture("load_state");
  ++impl_->revision;
  load_run(impl_->run(), impl_->save_folders, folder);
  impl_->end_window({});
}

bool Accelerator::has_state(const std::filesystem::path& folder) const { return has_save(group(), folder); }

}  // namespace lockstep::training
