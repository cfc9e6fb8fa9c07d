// Sweeps the settings of T5's training in one process per rank, or runs one trial for `wandb agent`. A trial
// is in trial.h.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <iostream>
#include <utility>

#include <lockstep/lockstep.h>

#include "common/flags.h"
#include "encoder_decoder/folder.h"
#include "trial.h"

using namespace lockstep;
namespace fs = std::filesystem;

namespace {

/// "four two seven" and "vier zwei sieben", for every three digits.
t5::Pairs spelled_digits() {
  const std::array<std::string, 10> english = {"zero", "one", "two",   "three", "four",
                                               "five", "six", "seven", "eight", "nine"};
  const std::array<std::string, 10> german = {"null", "eins",  "zwei",   "drei", "vier",
                                              "fünf", "sechs", "sieben", "acht", "neun"};
  t5::Pairs pairs(1000);
  for (size_t n = 0; n < pairs.size(); ++n) {
    const auto spell = [n](const auto& words) {
      return words[n / 100] + " " + words[n / 10 % 10] + " " + words[n % 10];
    };
    pairs[n] = {spell(english), spell(german)};
  }
  return pairs;
}

uint64_t checksum(const nn::Module& model) {
  uint64_t sum = 0;
  for (const Tensor& parameter : model.parameters()) {
    for (const float value : parameter.to_vector<float>())
      sum = sum * 1000003 + std::bit_cast<uint32_t>(value);
  }
  return sum;
}

/// Tries the model and the data before any trial, and describes them so that no others can resume the sweep.
/// Returns a line on truncated texts, if there are any.
std::string inspect(const sweep::Job& job, const fs::path& out, training::Config& context) {
  hub::Tokenizer tokenizer = hub::Tokenizer::byt5();
  if (!job.settings.model.empty()) {
    const t5::TextModel loaded = t5::load_folder(job.settings.model);
    tokenizer = loaded.tokenizer;
    context["checksum of the model"] = std::to_string(checksum(loaded.model));
  }
  const t5::Examples examples(job.pairs, tokenizer, job.model.limits);
  const std::string ids = std::to_string(examples.checksum(samples::hold_out(examples.size(), 0).training));
  // Release 0.1.0 used the first key for all models. With SentencePiece's ids, its value may differ from
  // ours.
  const fs::path info = out / "sweep-info.json";
  const bool may_be_older = !job.settings.model.empty() && fs::exists(info);
  const std::string older =
      may_be_older ? hub::Config(info).get<std::string>("context checksum of the data") : "";
  if (!older.empty() && older != ids) std::cerr << t5::kOtherIdsNotice;
  if (job.settings.model.empty() || !older.empty()) {
    context["checksum of the data"] = older.empty() ? ids : older;
  } else {
    context["checksum of the data's ids"] = ids;
  }
  context["batch size"] = job.settings.batch_size;
  context["frozen encoder"] = job.model.freeze_encoder;
  return examples.truncation_report;
}

/// Runs the trial that `wandb agent` has chosen, in a folder named after its run.
void run_for_agent(sweep::Job job, const training::SweepOptions& options, const fs::path& out,
                   const std::string& notice) {
  const dist::ProcessGroup group = dist::init_process_group();
  std::optional<training::Trial> trial = training::wandb_agent_trial(group);
  if (!trial) throw Error("--config is required, except under `wandb agent`; see --help");
  for (const auto& [name, value] : trial->config) {
    if (std::ranges::count(options.parameters, name) == 0)
      throw Error("the parameter '" + name + "' is not known; trials take lr, precision, optimizer, steps");
  }
  const char* run = std::getenv("WANDB_RUN_ID");
  trial->folder = out / (run != nullptr ? run : "trial");
  trial->seed = options.seed;
  if (!job.wandb) job.wandb.emplace();
  // The agent stops a trial with SIGTERM. That must end in status 0, or the agent counts a failure, and
  // gives up after a few.
  job.settings.stop_on_signal = true;
  if (group.rank() == 0) std::cout << notice << std::flush;
  sweep::run_trial(job, *trial, group);
}

/// Before the sweep, which would otherwise record every trial as failed for want of a package or a login.
void check_wandb(const training::WandbOptions& options) {
  if (std::getenv("WANDB_RUN_ID") != nullptr)
    throw Error(
        "WANDB_RUN_ID would put all trials into one run; unset it, or under `wandb agent` leave out "
        "--config");
  const dist::ProcessGroup group = dist::init_process_group();
  if (group.rank() == 0) training::WandbTracker(options).start();
  group.barrier();
}

}  // namespace

int main(int argc, char** argv) {
  fs::path config;
  fs::path out;
  fs::path data_file;
  data::TextPairOptions columns;
  int64_t seed = 0;
  std::optional<int64_t> eval_every;
  std::string project;
  sweep::Job job = {.settings = {.steps = 30}};
  training::SweepOptions options = {.parameters = {"lr", "precision", "optimizer", "steps"},
                                    .metrics = {"loss", "skipped_steps"}};

  samples::Flags flags("sweep",
                       "Trains T5 once for each trial of a sweep over lr, precision, optimizer and steps.");
  flags.add("config", config,
            "A Weights & Biases sweep configuration in YAML or JSON, with the metric loss; leave it out "
            "under `wandb agent`");
  flags.add("out", out, "Receives trials.jsonl and a folder per trial; a sweep that is there is resumed");
  flags.add("count", options.count, "The most trials in all, those of earlier runs included", 1);
  flags.add("model", job.settings.model,
            "A Hugging Face folder; by default a small T5 is trained from scratch");
  flags.add("data", data_file,
            "Pairs as TSV, CSV or JSON Lines; by default digits spelled in English and German");
  flags.add("source-column", columns.source, "The column or key of the sources, if that is not clear");
  flags.add("target-column", columns.target, "The same for the targets");
  flags.add("freeze-encoder", job.model.freeze_encoder, "Train only the decoder");
  flags.add("batch-size", job.settings.batch_size, "Pairs per rank and step", 1);
  flags.add("eval-every", eval_every, "Steps between the losses that early_terminate counts; by default 100",
            1);
  flags.add("shard-optimizer", job.data_parallel.shard_optimizer, samples::kShardHelp);
  flags.add("device", job.device, "By default a GPU if there is one");
  flags.add("seed", seed, "Seeds the search and every trial");
  flags.add("wandb", project, "Also logs each trial as a run in this project of Weights & Biases");

  return flags.run(argc, argv, [&] {
    if (out.empty())
      throw Error("--out is required, and so is --config except under `wandb agent`; see --help");
    job.pairs = data_file.empty() ? spelled_digits() : data::read_text_pairs(data_file, columns);
    std::string notice = inspect(job, out, options.context);
    options.seed = seed;
    if (eval_every) options.context["steps between reports"] = job.settings.eval_every = *eval_every;
    if (!project.empty()) job.wandb = {.project = project};
    if (config.empty()) {
      run_for_agent(job, options, out, notice);
      return 0;
    }
    if (job.wandb) {
      if (std::getenv("WANDB_RUN_GROUP") == nullptr)
        job.wandb->group = (fs::weakly_canonical(out) / "").parent_path().filename();
      check_wandb(*job.wandb);
    }

    const auto trial = [&](const training::Trial& settings, const dist::ProcessGroup& group) {
      if (group.rank() == 0) std::cout << std::exchange(notice, "") << std::flush;
      if (job.wandb) job.wandb->name = settings.folder.filename().string();
      return sweep::run_trial(job, settings, group);
    };
    const std::vector<training::TrialResult> ranking = training::run_sweep(config, out, trial, options);
    if (!ranking.front().error.empty())
      throw Error("every trial failed; the first with: " + ranking.front().error);
    return 0;
  });
}
