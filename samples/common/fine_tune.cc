#include "common/fine_tune.h"

#include <algorithm>
#include <cmath>
#include <fstream>

#include "common/fail.h"

namespace samples {

using namespace lockstep;
namespace fs = std::filesystem;
using training::Accelerator;

namespace {

constexpr int64_t kLogEvery = 10;
constexpr int64_t kMostHeldOut = 256;

class Subset : public data::Dataset {
 public:
  Subset(DatasetPointer all, Indices indices) : all_(std::move(all)), indices_(std::move(indices)) {}
  int64_t size() const override { return std::ssize(indices_); }
  data::Sample get(int64_t index) const override { return all_->get(indices_[index]); }

 private:
  DatasetPointer all_;
  Indices indices_;
};

/// For a loss that is not finite. Skipping such steps, as is right in other precisions, would only shrink the
/// loss scale to no effect.
void refuse_if_in_fp16(const Accelerator& accelerator) {
  const auto autocast = accelerator.autocast();
  const Tensor one = ones({1, 1}, {.device = accelerator.device()});
  if (matmul(one, one).dtype() != DType::F16) return;
  fail(
      "the model's activations overflowed fp16, whose largest number is 65504, and no loss scale can prevent "
      "it; ",
      "use the precision bf16 or fp32");
}

std::unique_ptr<optim::Optimizer> make_optimizer(const nn::Module& model, const RunSettings& settings,
                                                 double lr) {
  // The rate does not depend on the number of steps, so a finished run can be extended.
  const optim::Schedule schedule = {.warmup_steps = settings.warmup_steps};
  if (settings.optimizer == "adamw") {
    return std::make_unique<optim::AdamW>(
        model.parameters(),
        optim::AdamWOptions{.lr = lr, .max_grad_norm = settings.max_grad_norm, .schedule = schedule});
  }
  if (settings.optimizer != "adafactor")
    fail("the optimizer must be adamw or adafactor, not '", settings.optimizer, "'");
  return std::make_unique<optim::Adafactor>(model.parameters(),
                                            optim::AdafactorOptions{.lr = lr,
                                                                    .scale_parameter = false,
                                                                    .relative_step = false,
                                                                    .max_grad_norm = settings.max_grad_norm,
                                                                    .schedule = schedule});
}

/// Collective: makes sure that the run will replace no model, and returns whether there is a run to continue.
bool check_output(const Accelerator& accelerator, const RunSettings& settings) {
  const fs::path& out = settings.out;
  if (out.empty()) return false;
  std::error_code error;
  if (fs::equivalent(out, settings.model, error))
    fail("the output folder ", out.string(),
         " is the model's own, and training would replace it; choose another");
  if (!fs::create_directories(out, error) && error)
    fail("cannot create the output folder ", out.string(), ": ", error.message());

  const bool has_run = accelerator.has_state(out / "checkpoints");
  if (has_run && !settings.resume)
    fail(out.string(),
         " holds an earlier run; continue it with --resume, remove it, or choose another folder");
  for (const char* name :
       {"model.safetensors", "config.json", "spiece.model", "tokenizer.json", "adapter_config.json"}) {
    if (!has_run && fs::exists(out / name))
      fail(out.string(), " already has a ", name, " and no checkpoint to resume; choose another folder");
  }
  return has_run;
}

class Run {
 public:
  Run(Accelerator& accelerator, const Task& task, const RunSettings& settings)
      : accelerator_(accelerator),
        task_(task),
        settings_(settings),
        report_(accelerator.is_main_process() && settings.report != nullptr ? settings.report->rdbuf()
                                                                            : nullptr),
        lr_(settings.lr.value_or(task.default_lr)),
        optimizer_(make_optimizer(task.trained, settings, lr_)),
        split_(hold_out(task.data->size(), settings.held_out, task.noun)),
        loader_(Subset(task.data, split_.training), loader_options(/*shuffle=*/true)),
        description_(joined("lr ", lr_, ", ", settings.warmup_steps, " warm-up steps, clipping at ",
                            settings.max_grad_norm, ", ", task.describe(split_.training))),
        training_loss_(accelerator.group()) {
    task.trained.train();
    accelerator.prepare("model", task.trained);
    accelerator.prepare(settings.optimizer, *optimizer_);
    accelerator.prepare("loader", loader_);
    accelerator.prepare("training_loss", training_loss_);
    accelerator.prepare("initial_loss", result_.initial_loss);
    accelerator.prepare("description", description_);
    introduce();
  }

  void start() {
    training::Config config = {{"model", settings_.model.string()},
                               {"optimizer", settings_.optimizer},
                               {"lr", lr_},
                               {"batch_size", settings_.batch_size}};
    config.insert(task_.logged.begin(), task_.logged.end());
    accelerator_.log_config(config);
    result_.initial_loss = evaluate();
  }

  void resume() {
    const std::string wanted = description_;
    accelerator_.load_state(settings_.out / "checkpoints");
    if (task_.is_older_form && task_.is_older_form(description_, wanted)) description_ = wanted;
    if (description_ != wanted)
      fail("cannot resume ", settings_.out.string(), ": it was trained with ", description_,
           "; this run has ", wanted);
    if (accelerator_.steps() > settings_.steps) {
      fail("cannot resume ", settings_.out.string(), " for ", settings_.steps, " steps in all: it has done ",
           accelerator_.steps());
    }
    report_ << "Resuming after step " << accelerator_.steps() << '.' << std::endl;
  }

  RunResult finish() {
    const int64_t left = settings_.steps - accelerator_.steps();
    if (left > 0) {
      loop(left);
    } else {
      result_.loss = score_held_out();
    }
    result_.steps = accelerator_.steps();
    result_.skipped_steps = optimizer_->skipped_steps();
    if (!settings_.out.empty() && !result_.interrupted) {
      if (accelerator_.is_main_process()) task_.save(settings_.out);
      accelerator_.wait_for_everyone(std::chrono::hours(1));
    }
    accelerator_.end_training();
    conclude();
    return result_;
  }

 private:
  data::DataLoaderOptions loader_options(bool shuffle) const {
    data::DataLoaderOptions options = task_.loader;
    options.batch_size = settings_.batch_size;
    options.shuffle = shuffle;
    // The loader leaves a rank a single sample only in these two cases.
    const int64_t left = std::ssize(split_.training) % (options.batch_size * accelerator_.num_processes());
    options.drop_last =
        task_.needs_two_samples && shuffle && (left == 1 || (options.batch_size == 2 && left % 2 == 1));
    return options;
  }

  void loop(int64_t left) {
    training::ProgressBar progress(left, {.file = report_.rdbuf() != nullptr ? stderr : nullptr});
    for (bool is_last = false; !is_last && !result_.interrupted;) {
      const Tensor grad_norm = step().grad_norm;
      is_last = accelerator_.steps() == settings_.steps;
      result_.interrupted = !is_last && settings_.stop_on_signal && accelerator_.should_stop();
      const auto is_due = [&](int64_t every) { return is_last || accelerator_.steps() % every == 0; };

      if (is_due(settings_.eval_every)) {
        const double loss = evaluate();
        if (settings_.ends_early && settings_.ends_early(loss)) is_last = true;
      }
      if (is_due(kLogEvery)) {
        const double loss = take_training_loss();
        accelerator_.log({{"train_loss", loss}, {"grad_norm", grad_norm}});
        std::vector<std::pair<std::string, TensorOrScalar>> shown = {{"loss", loss}};
        if (result_.loss != 0) shown.emplace_back("last evaluation", result_.loss);
        progress.set_postfix(std::move(shown));
      }
      const bool saves = !settings_.out.empty() && (is_due(settings_.save_every) || result_.interrupted);
      if (saves) accelerator_.save_state(settings_.out / "checkpoints");
      progress.update();
    }
    progress.close();
  }

  optim::StepResult step() {
    const int64_t bytes_before = accelerator_.group().bytes_communicated();
    do {
      const data::Batch batch = loader_.next();
      const auto autocast = accelerator_.autocast();
      const Loss loss = task_.loss(batch);
      // Weighted so, every token or image counts the same, however they are spread over ranks and
      // micro-batches.
      accelerator_.backward(loss.mean, {.weight = loss.count});
      training_loss_.add(loss.mean, loss.count);
    } while (!accelerator_.sync_gradients());
    optim::StepResult result = accelerator_.step(*optimizer_);
    result_.bytes_per_step = accelerator_.group().bytes_communicated() - bytes_before;
    return result;
  }

  /// The mean over all ranks since the last call.
  double take_training_loss() {
    const double loss = training_loss_.compute();
    training_loss_.reset();
    if (!std::isfinite(loss)) refuse_if_in_fp16(accelerator_);
    return loss;
  }

  double score_held_out() {
    Indices scored = split_.held_out.empty() ? split_.training : split_.held_out;
    if (split_.held_out.empty()) scored.resize(std::min(std::ssize(scored), kMostHeldOut));
    const auto data = std::make_shared<Subset>(task_.plain_data ? task_.plain_data : task_.data, scored);
    task_.trained.eval();
    const double loss = score(accelerator_, data, loader_options(/*shuffle=*/false), task_.loss).loss;
    task_.trained.train();
    return loss;
  }

  double evaluate() {
    result_.loss = score_held_out();
    accelerator_.log({{"held_out_loss", result_.loss}});
    return result_.loss;
  }

  void introduce() {
    int64_t all = 0;
    int64_t trained = 0;
    for (const Tensor& parameter : task_.trained.parameters()) {
      all += parameter.numel();
      if (parameter.requires_grad()) trained += parameter.numel();
    }
    report_ << "Training " << trained << " of " << all << " parameters on " << accelerator_.device()
            << ", ranks: " << accelerator_.num_processes() << ". Of the " << task_.noun << ", "
            << split_.training.size() << " to train on, " << split_.held_out.size() << " held out.\n"
            << task_.notice << std::flush;
  }

  void conclude() {
    if (result_.skipped_steps > 0)
      report_ << "Skipped " << result_.skipped_steps << " of " << result_.steps
              << " steps: their gradients were not finite.\n";
    if (accelerator_.num_processes() > 1 && result_.bytes_per_step > 0)
      report_ << "Bytes reduced per step: " << result_.bytes_per_step << ".\n";
    if (result_.interrupted) {
      report_ << "Stopped after step " << result_.steps << "; continue with --resume.\n";
    } else {
      if (!settings_.out.empty()) report_ << "Wrote the model to " << settings_.out.string() << ".\n";
      report_ << "After step " << result_.steps << ", the "
              << (split_.held_out.empty() ? "training" : "held-out") << " loss went from "
              << result_.initial_loss << " to " << result_.loss << '\n';
    }
    report_.flush();
  }

  Accelerator& accelerator_;
  const Task& task_;
  const RunSettings& settings_;
  std::ostream report_;
  double lr_;
  std::unique_ptr<optim::Optimizer> optimizer_;
  Split split_;
  data::DataLoader loader_;
  std::string description_;
  training::Metric training_loss_;
  RunResult result_;
};

}  // namespace

void Checksum::add_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  for (char byte = 0; file.get(byte);) add(static_cast<uint8_t>(byte));
}

Split hold_out(int64_t total, std::optional<int64_t> count, const std::string& noun) {
  if (total == 0) fail("there are no ", noun, " to train on");
  const int64_t wanted = count.value_or(std::min({(total + 9) / 10, kMostHeldOut, total - 1}));
  if (wanted < 0 || wanted >= total)
    fail("cannot hold out ", wanted, " of ", total, " ", noun, ": at least one must be left to train on");

  const GeneratorGuard fixed{Generator(0)};
  const Indices places = randperm(total).to_vector<int64_t>();
  Split split;
  for (int64_t i = 0; i < total; ++i) (places[i] < wanted ? split.held_out : split.training).push_back(i);
  return split;
}

Score score(const Accelerator& accelerator, DatasetPointer data, const data::DataLoaderOptions& loader,
            const std::function<Loss(const data::Batch&)>& loss) {
  const NoGrad no_grad;
  const auto autocast = accelerator.autocast();
  data::DataLoader batches(std::move(data), loader);
  batches.shard(accelerator.group());
  batches.to(accelerator.device());

  training::Metric mean(accelerator.group());
  for (const data::Batch& batch : batches) {
    const Loss part = loss(batch);
    mean.add(part.mean, part.count);
  }
  const Score result = {.loss = mean.compute(), .count = std::llround(mean.count())};
  if (std::isfinite(result.loss)) return result;
  refuse_if_in_fp16(accelerator);
  fail("the model's output is not finite: its weights have diverged; train it with a lower learning rate");
}

RunResult fine_tune(Accelerator& accelerator, const Task& task, const RunSettings& settings) {
  if (settings.steps < 1 || settings.eval_every < 1 || settings.save_every < 1)
    fail("train: steps, eval_every and save_every must be at least 1");
  const bool resumes = check_output(accelerator, settings);
  Run run(accelerator, task, settings);
  if (resumes) {
    run.resume();
  } else {
    run.start();
  }
  return run.finish();
}

}  // namespace samples
