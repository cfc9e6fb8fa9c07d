#include "train.h"

#include <cmath>

#include "files.h"
#include "folder.h"
#include "inference.h"

namespace t5 {

using namespace lockstep;
namespace fs = std::filesystem;
using training::Accelerator;

namespace {

constexpr int64_t kLogEvery = 10;
constexpr size_t kMostScoredInstead = 256;

double learning_rate(const TrainSettings& settings) {
  return settings.lr.value_or(settings.model.empty() ? 1e-3 : 3e-4);
}

std::string optimizer_name(const TrainSettings& settings) {
  return settings.optimizer == OptimizerKind::AdamW ? "adamw" : "adafactor";
}

std::unique_ptr<optim::Optimizer> make_optimizer(const Model& model, const TrainSettings& settings) {
  // The rate does not depend on the number of steps, so a finished run can be extended.
  const optim::Schedule schedule = {.warmup_steps = settings.warmup_steps};
  const double lr = learning_rate(settings);
  if (settings.optimizer == OptimizerKind::AdamW) {
    return std::make_unique<optim::AdamW>(
        model.parameters(),
        optim::AdamWOptions{.lr = lr, .max_grad_norm = settings.max_grad_norm, .schedule = schedule});
  }
  return std::make_unique<optim::Adafactor>(model.parameters(),
                                            optim::AdafactorOptions{.lr = lr,
                                                                    .scale_parameter = false,
                                                                    .relative_step = false,
                                                                    .max_grad_norm = settings.max_grad_norm,
                                                                    .schedule = schedule});
}

/// What a resumed run must share with the one that it continues.
std::string describe(const TrainSettings& settings, const Examples& examples) {
  std::ostringstream text;
  text << "lr " << learning_rate(settings) << ", " << settings.warmup_steps << " warm-up steps, clipping at "
       << settings.max_grad_norm << ", the encoder " << (settings.freeze_encoder ? "frozen" : "trained")
       << ", and " << examples.size() << " pairs whose tokens have the checksum " << std::hex
       << examples.checksum();
  return text.str();
}

/// Collective: makes sure that the run will replace no model, and returns whether there is a run to continue.
bool check_output(const Accelerator& accelerator, const TrainSettings& settings) {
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
  for (const char* name : {"model.safetensors", "config.json", "spiece.model", "tokenizer.json"}) {
    if (!has_run && fs::exists(out / name))
      fail(out.string(), " already has a ", name, " and no checkpoint to resume; choose another folder");
  }
  return has_run;
}

class Run {
 public:
  Run(Accelerator& accelerator, const Split& split, const TrainSettings& settings)
      : accelerator_(accelerator),
        settings_(settings),
        report_(accelerator.is_main_process() && settings.report != nullptr ? settings.report->rdbuf()
                                                                            : nullptr),
        text_model_(settings.model.empty() ? TextModel{Model(settings.architecture)}
                                           : load_folder(settings.model)),
        model_(text_model_.model),
        optimizer_(make_optimizer(model_, settings)),
        training_(tokenize(split.training)),
        held_out_(tokenize(!split.held_out.empty() ? split.held_out : first_of(split.training))),
        loader_(training_, {.batch_size = settings.batch_size, .shuffle = true, .collate_fn = collate}),
        scored_(split.held_out.empty() ? "training" : "held-out"),
        description_(describe(settings, *training_)),
        training_loss_(accelerator.group()) {
    model_.train();
    if (settings.freeze_encoder) model_.encoder.freeze();
    model_.encoder.checkpoint_activations = settings.checkpoint_activations;
    model_.decoder.checkpoint_activations = settings.checkpoint_activations;

    accelerator.prepare("model", model_);
    accelerator.prepare(optimizer_name(settings), *optimizer_);
    accelerator.prepare("loader", loader_);
    accelerator.prepare("training_loss", training_loss_);
    accelerator.prepare("initial_loss", result_.initial_loss);
    accelerator.prepare("description", description_);
    introduce(split);
  }

  void start() {
    accelerator_.log_config({{"model", settings_.model.string()},
                             {"optimizer", optimizer_name(settings_)},
                             {"lr", learning_rate(settings_)},
                             {"batch_size", settings_.batch_size},
                             {"freeze_encoder", settings_.freeze_encoder}});
    result_.initial_loss = evaluate();
  }

  void resume() {
    const std::string wanted = description_;
    accelerator_.load_state(settings_.out / "checkpoints");
    if (description_ != wanted)
      fail("cannot resume ", settings_.out.string(), ": it was trained with ", description_,
           "; this run has ", wanted);
    if (accelerator_.steps() > settings_.steps) {
      fail("cannot resume ", settings_.out.string(), " for ", settings_.steps, " steps in all: it has done ",
           accelerator_.steps());
    }
    report_ << "Resuming after step " << accelerator_.steps() << '.' << std::endl;
  }

  TrainResult finish() {
    const int64_t left = settings_.steps - accelerator_.steps();
    if (left > 0) {
      loop(left);
    } else {
      result_.loss = score_held_out();
    }
    result_.steps = accelerator_.steps();
    result_.skipped_steps = optimizer_->skipped_steps();
    if (!settings_.out.empty() && !result_.interrupted) {
      if (accelerator_.is_main_process()) save_folder(text_model_, settings_.out);
      accelerator_.wait_for_everyone(std::chrono::hours(1));
    }
    accelerator_.end_training();
    conclude();
    return result_;
  }

 private:
  static Pairs first_of(const Pairs& pairs) {
    return {pairs.begin(), pairs.begin() + static_cast<int64_t>(std::min(pairs.size(), kMostScoredInstead))};
  }

  std::shared_ptr<const Examples> tokenize(const Pairs& pairs) const {
    return std::make_shared<const Examples>(pairs, text_model_.tokenizer, settings_.limits);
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
      const Tensor loss = model_.loss(batch[0], batch[1], batch[2]);
      // Weighted so, every token counts the same, however the pairs are spread over ranks and micro-batches.
      const Tensor tokens = (batch[2] != kIgnored).sum();
      accelerator_.backward(loss, {.weight = tokens});
      training_loss_.add(loss, tokens);
    } while (!accelerator_.sync_gradients());
    optim::StepResult result = accelerator_.step(*optimizer_);
    result_.bytes_per_step = accelerator_.group().bytes_communicated() - bytes_before;
    return result;
  }

  /// The mean over all ranks since the last call.
  double take_training_loss() {
    const double loss = training_loss_.compute();
    training_loss_.reset();
    // Skipping these steps, as is right in other precisions, would only shrink the loss scale to no effect.
    const auto autocast = accelerator_.autocast();
    if (!std::isfinite(loss) && product_dtype(model_) == DType::F16) refuse_non_finite(model_);
    return loss;
  }

  double score_held_out() {
    const auto autocast = accelerator_.autocast();
    model_.eval();
    const double loss = score(model_, held_out_, settings_.batch_size, accelerator_.group()).loss;
    model_.train();
    return loss;
  }

  double evaluate() {
    result_.loss = score_held_out();
    accelerator_.log({{"held_out_loss", result_.loss}});
    return result_.loss;
  }

  void introduce(const Split& split) {
    int64_t all = 0;
    int64_t trained = 0;
    for (const Tensor& parameter : model_.parameters()) {
      all += parameter.numel();
      if (parameter.requires_grad()) trained += parameter.numel();
    }
    report_ << "Training " << trained << " of " << all << " parameters on " << accelerator_.device()
            << ", ranks: " << accelerator_.num_processes() << ". Pairs: " << split.training.size()
            << " to train on, " << split.held_out.size() << " held out.\n";
    if (const std::string line = training_->truncation_report(); !line.empty())
      report_ << "Training pairs: " << line;
    if (const std::string line = held_out_->truncation_report(); !line.empty() && !split.held_out.empty())
      report_ << "Held-out pairs: " << line;
    report_.flush();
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
      report_ << "After step " << result_.steps << ", the " << scored_ << " loss went from "
              << result_.initial_loss << " to " << result_.loss << '\n';
    }
    report_.flush();
  }

  Accelerator& accelerator_;
  const TrainSettings& settings_;
  std::ostream report_;
  TextModel text_model_;
  Model& model_;
  std::unique_ptr<optim::Optimizer> optimizer_;
  std::shared_ptr<const Examples> training_;
  std::shared_ptr<const Examples> held_out_;
  data::DataLoader loader_;
  const char* scored_;
  std::string description_;
  training::Metric training_loss_;
  TrainResult result_;
};

}  // namespace

OptimizerKind parse_optimizer(const std::string& name) {
  if (name == "adamw") return OptimizerKind::AdamW;
  if (name == "adafactor") return OptimizerKind::Adafactor;
  fail("the optimizer must be adamw or adafactor, not '", name, "'");
}

TrainResult train(Accelerator& accelerator, const Pairs& pairs, const TrainSettings& settings) {
  if (settings.steps < 1 || settings.eval_every < 1 || settings.save_every < 1)
    fail("train: steps, eval_every and save_every must be at least 1");
  const bool resumes = check_output(accelerator, settings);
  Run run(accelerator, hold_out(pairs, settings.held_out), settings);
  if (resumes) {
    run.resume();
  } else {
    run.start();
  }
  return run.finish();
}

}  // namespace t5
