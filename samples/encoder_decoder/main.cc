// Trains, scores and runs T5. The model is in model.h, and what is done with it in tasks.h.

#include <algorithm>
#include <iostream>

#include "common/commands.h"
#include "common/fail.h"
#include "tasks.h"

using namespace lockstep;
namespace fs = std::filesystem;
using samples::require;

namespace {

constexpr const char* kUsage = R"(Trains, scores and runs T5, T5 v1.1 / FLAN-T5 and mT5.
Usage:
  encoder_decoder train [--model DIR] --data FILE --out DIR [OPTIONS]
  encoder_decoder score --model DIR --data FILE [OPTIONS]
  encoder_decoder generate --model DIR [OPTIONS] <LINES
  encoder_decoder tokenize --model DIR <LINES
)";

/// The flags that name the pairs.
struct Data {
  Data(samples::Flags& flags, t5::Limits& limits) {
    flags.add("data", file, "Pairs of source and target, as TSV, CSV or JSON Lines");
    flags.add("source-column", columns.source, "The column or key of the sources, if that is not clear");
    flags.add("target-column", columns.target, "The same for the targets");
    flags.add("max-source-tokens", limits.source, "Longer sources are truncated", 2);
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
  t5::TrainSettings settings;
  samples::Flags flags("encoder_decoder train",
                       "Fine-tunes a T5, or without --model trains a small byte-level one from scratch.");
  Data data(flags, settings.limits);
  samples::TrainCommand command(flags, "pairs", "0.0003, or 0.001 from scratch");
  flags.add("freeze-encoder", settings.freeze_encoder, "Train only the decoder");
  flags.add("checkpoint-activations", settings.checkpoint_activations,
            "Save memory by computing each block again in backward");

  return flags.run(argc, argv, [&] {
    return command.run(
        [&](auto& accelerator) { return t5::train(accelerator, data.read(), command.settings, settings); });
  });
}

int score(int argc, char** argv) {
  fs::path folder;
  training::AcceleratorOptions options;
  t5::Limits limits;
  data::DataLoaderOptions loader = {.batch_size = 8, .collate_fn = t5::collate};
  samples::Flags flags("encoder_decoder score", "Prints the mean loss per target token on its last line.");
  samples::add_model_flags(flags, folder, options);
  Data data(flags, limits);
  flags.add("batch-size", loader.batch_size, "Pairs per rank at a time", 1);

  return flags.run(argc, argv, [&] {
    require("--model", folder);
    const t5::Pairs pairs = data.read();
    const training::Accelerator accelerator(options);
    t5::TextModel loaded = t5::load_folder(folder);
    loaded.model.to(accelerator.device());
    const auto examples = std::make_shared<const t5::Examples>(pairs, loaded.tokenizer, limits);
    const auto [loss, tokens] = samples::score(accelerator, examples, loader,
                                               std::bind_front(t5::batch_loss, std::cref(loaded.model)));
    samples::print_score(accelerator,
                         samples::joined(examples->truncation_report, "Pairs: ", pairs.size(),
                                         ". Target tokens: ", tokens, ". Mean loss per target token:"),
                         loss);
    return 0;
  });
}

int generate(int argc, char** argv) {
  fs::path folder;
  training::AcceleratorOptions options = {.group = dist::ProcessGroup()};
  t5::Limits limits = {.target = 256};
  int64_t batch_size = 1;
  bool keep_special_tokens = false;
  samples::Flags flags("encoder_decoder generate",
                       "Decodes each line of standard input greedily, and prints one line for it.");
  samples::add_model_flags(flags, folder, options);
  flags.add("max-source-tokens", limits.source, "Longer sources are truncated", 2);
  flags.add("max-new-tokens", limits.target, "An output is cut off after these", 1);
  flags.add("batch-size", batch_size, "Lines that are read before any is answered", 1);
  flags.add("keep-special-tokens", keep_special_tokens, "Print <extra_id_0>, </s> and the like");

  return flags.run(argc, argv, [&] {
    require("--model", folder);
    const training::Accelerator accelerator(options);
    t5::TextModel loaded = t5::load_folder(folder);
    loaded.model.to(accelerator.device());
    t5::Ids ends = hub::read_eos_token_id(folder);
    if (ends.empty()) ends = {t5::kEnd};
    int64_t truncated = 0;
    int64_t unfinished = 0;
    const auto encode = [&](const std::string& line) {
      return t5::encode(loaded.tokenizer, line, limits.source, truncated);
    };
    const auto answer = [&](const std::vector<t5::Ids>& sources) {
      const auto autocast = accelerator.autocast();
      std::vector<std::string> answers;
      for (const t5::Ids& ids : t5::generate(loaded.model, sources, limits.target, ends)) {
        unfinished += std::ranges::count(ends, ids.back()) == 0;
        answers.push_back(loaded.tokenizer.decode(ids, {.skip_special_tokens = !keep_special_tokens}));
      }
      return answers;
    };
    samples::LineReader lines(std::cin, /*trims=*/true);
    samples::answer_lines(lines, std::cout, batch_size, encode, answer);
    if (truncated > 0)
      std::cerr << "Truncated " << truncated << " of " << lines.count() << " lines to " << limits.source
                << " tokens.\n";
    if (unfinished > 0)
      std::cerr << "Cut off " << unfinished << " of " << lines.count() << " outputs at " << limits.target
                << " tokens; --max-new-tokens sets that.\n";
    return 0;
  });
}

int tokenize(int argc, char** argv) {
  fs::path folder;
  samples::Flags flags("encoder_decoder tokenize", "Prints the token ids of each line of standard input.");
  flags.add("model", folder, "A Hugging Face folder");
  return flags.run(argc, argv, [&] {
    require("--model", folder);
    samples::tokenize_lines(samples::LineReader(std::cin, /*trims=*/true), std::cout, hub::Tokenizer(folder));
    return 0;
  });
}

}  // namespace

int main(int argc, char** argv) {
  return samples::run_command(
      argc, argv, "encoder_decoder", kUsage,
      {{"train", train}, {"score", score}, {"generate", generate}, {"tokenize", tokenize}});
}
