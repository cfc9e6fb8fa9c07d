// Trains, scores and runs T5. The model is in model.h, and the training loop in train.cc.

#include <iomanip>
#include <iostream>

#include <lockstep/lockstep.h>

#include "common/flags.h"
#include "files.h"
#include "folder.h"
#include "inference.h"
#include "lines.h"
#include "train.h"

using namespace lockstep;
namespace fs = std::filesystem;

namespace {

constexpr const char* kUsage = R"(Trains, scores and runs T5 and T5 v1.1 / FLAN-T5.
Usage:
  encoder_decoder train [--model DIR] --data FILE --out DIR [OPTIONS]
  encoder_decoder score --model DIR --data FILE [OPTIONS]
  encoder_decoder generate --model DIR [OPTIONS] <LINES
  encoder_decoder tokenize --model DIR <LINES
Each command lists its options with --help.
)";

void require(const char* flag, const fs::path& value) {
  if (value.empty()) t5::fail(flag, " is required; see --help");
}

void add_model_flags(samples::Flags& flags, fs::path& model, training::AcceleratorOptions& options,
                     t5::Limits& limits) {
  flags.add("model", model, "A Hugging Face folder: config.json, model.safetensors and spiece.model");
  flags.add("precision", options.precision, "T5 often overflows in fp16; bf16 is its mixed precision");
  flags.add("device", options.device, "By default a GPU if there is one");
  flags.add("max-source-tokens", limits.source, "Longer sources are truncated", 2);
}

/// The flags that name the pairs.
struct Data {
  Data(samples::Flags& flags, t5::Limits& limits) {
    flags.add("data", file, "Pairs of source and target, as TSV, CSV or JSON Lines");
    flags.add("source-column", columns.source, "The column or key of the sources, if that is not clear");
    flags.add("target-column", columns.target, "The same for the targets");
    flags.add("max-target-tokens", limits.target, "Longer targets are truncated", 2);
  }

  t5::Pairs read() const {
    require("--data", file);
    return data::read_text_pairs(file, columns);
  }

  fs::path file;
  data::TextPairOptions columns;
};

int train(int argc, char** argv) {
  t5::TrainSettings settings = {.stop_on_signal = true, .report = &std::cout};
  training::AcceleratorOptions options = {.catch_signals = true};
  std::string optimizer = "adamw";
  int64_t seed = 0;
  std::string project;

  samples::Flags flags("encoder_decoder train",
                       "Fine-tunes a T5, or without --model trains a small byte-level one from scratch.");
  add_model_flags(flags, settings.model, options, settings.limits);
  Data data(flags, settings.limits);
  flags.add("out", settings.out, "Receives the model, checkpoints and logs");
  flags.add("resume", settings.resume, "Continue from the newest checkpoint in --out, if there is one");
  flags.add("freeze-encoder", settings.freeze_encoder, "Train only the decoder");
  flags.add("steps", settings.steps, "In all, those before --resume included", 1);
  flags.add("batch-size", settings.batch_size, "Pairs per rank and micro-batch", 1);
  flags.add("accumulation", options.accumulation_steps, "Micro-batches per step", 1);
  flags.add("optimizer", optimizer, "Adafactor needs far less memory", {"adamw", "adafactor"});
  flags.add("lr", settings.lr, "By default 0.0003, or 0.001 from scratch");
  flags.add("warmup-steps", settings.warmup_steps, "The rate rises linearly over these");
  flags.add("max-grad-norm", settings.max_grad_norm, "Gradients are clipped to this norm");
  flags.add("checkpoint-activations", settings.checkpoint_activations,
            "Save memory by computing each block again in backward");
  flags.add("held-out", settings.held_out, "Pairs kept for validation; by default a tenth, at most 256");
  flags.add("eval-every", settings.eval_every, "Steps between validations", 1);
  flags.add("save-every", settings.save_every, "Steps between checkpoints", 1);
  flags.add("seed", seed, "Seeds the order of the pairs, dropout and new weights");
  flags.add("wandb", project, "Also logs to this project of Weights & Biases");

  return flags.run(argc, argv, [&] {
    require("--out", settings.out);
    const t5::Pairs pairs = data.read();
    settings.optimizer = t5::parse_optimizer(optimizer);
    options.seed = seed;

    training::JsonLinesTracker json_lines(settings.out / "logs");
    training::TensorBoardTracker tensorboard(settings.out / "logs");
    training::WandbTracker wandb({.project = project});
    training::Accelerator accelerator(options);
    accelerator.prepare("json_lines", json_lines);
    accelerator.prepare("tensorboard", tensorboard);
    if (!project.empty()) accelerator.prepare("wandb", wandb);
    const int status = t5::train(accelerator, pairs, settings).interrupted ? samples::kStopped : 0;
    wandb.finish(status);
    return status;
  });
}

int score(int argc, char** argv) {
  fs::path folder;
  training::AcceleratorOptions options;
  t5::Limits limits;
  int64_t batch_size = 8;

  samples::Flags flags("encoder_decoder score", "Prints the mean loss per target token on its last line.");
  add_model_flags(flags, folder, options, limits);
  Data data(flags, limits);
  flags.add("batch-size", batch_size, "Pairs per rank at a time", 1);

  return flags.run(argc, argv, [&] {
    require("--model", folder);
    const t5::Pairs pairs = data.read();
    const training::Accelerator accelerator(options);
    t5::TextModel loaded = t5::load_folder(folder);
    loaded.model.to(accelerator.device());
    const auto examples = std::make_shared<const t5::Examples>(pairs, loaded.tokenizer, limits);

    const auto autocast = accelerator.autocast();
    const t5::Score score = t5::score(loaded.model, examples, batch_size, accelerator.group());
    if (accelerator.is_main_process()) {
      std::cout << examples->truncation_report() << "Pairs: " << pairs.size()
                << ". Target tokens: " << score.tokens << ". Mean loss per target token:\n"
                << std::fixed << std::setprecision(6) << score.loss << std::endl;
    }
    if (!std::cout) t5::fail("cannot write to standard output");
    return 0;
  });
}

int generate(int argc, char** argv) {
  fs::path folder;
  training::AcceleratorOptions options = {.group = dist::ProcessGroup()};
  t5::Limits limits;
  t5::LineSettings settings;

  samples::Flags flags("encoder_decoder generate",
                       "Decodes each line of standard input greedily, and prints one line for it.");
  add_model_flags(flags, folder, options, limits);
  flags.add("max-new-tokens", settings.max_new_tokens, "An output is cut off after these", 1);
  flags.add("batch-size", settings.batch_size, "Lines that are read before any is answered", 1);
  flags.add("keep-special-tokens", settings.keep_special_tokens, "Print <extra_id_0>, </s> and the like");

  return flags.run(argc, argv, [&] {
    require("--model", folder);
    const training::Accelerator accelerator(options);
    t5::TextModel loaded = t5::load_folder(folder);
    loaded.model.to(accelerator.device());
    settings.max_source_tokens = limits.source;

    const auto autocast = accelerator.autocast();
    std::cerr << t5::answer_lines(loaded, std::cin, std::cout, settings);
    return 0;
  });
}

int tokenize(int argc, char** argv) {
  fs::path folder;
  samples::Flags flags("encoder_decoder tokenize", "Prints the token ids of each line of standard input.");
  flags.add("model", folder, "A Hugging Face folder");
  return flags.run(argc, argv, [&] {
    require("--model", folder);
    t5::tokenize_lines(t5::Tokenizer(folder), std::cin, std::cout);
    return 0;
  });
}

}  // namespace

int main(int argc, char** argv) {
  const std::string command = argc > 1 ? argv[1] : "";
  if (command == "train") return train(argc - 1, argv + 1);
  if (command == "score") return score(argc - 1, argv + 1);
  if (command == "generate") return generate(argc - 1, argv + 1);
  if (command == "tokenize") return tokenize(argc - 1, argv + 1);
  if (command == "--version") {
    samples::print_version("encoder_decoder");
    return 0;
  }
  if (command == "--help" || command == "-h") {
    std::cout << kUsage;
    return 0;
  }
  std::cerr << "encoder_decoder: the first argument must be train, score, generate or tokenize; see --help\n";
  return 1;
}
