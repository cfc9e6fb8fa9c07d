// Trains, scores and runs GPT-2 and Llama. The models are in gpt2.cc and llama.cc.

#include <algorithm>
#include <bit>
#include <iostream>

#include "blocks.h"
#include "common/commands.h"
#include "common/fail.h"
#include "common/lines.h"

using namespace lockstep;
namespace fs = std::filesystem;
using samples::fail;
using samples::Ids;
using samples::joined;
using samples::require;

namespace {

constexpr const char* kUsage = R"(Trains, scores and runs language models of the GPT-2 and Llama families.
Usage:
  language_model train [--model DIR] --data FILE --out DIR [--lora-rank N] [OPTIONS]
  language_model score --model DIR --data FILE [OPTIONS]
  language_model generate --model DIR [OPTIONS] <LINES
  language_model tokenize --model DIR <LINES
  language_model merge --model DIR --out DIR
)";
constexpr const char* kBaseHelp =
    "If --model holds adapters, their model's folder; by default the one that they name";

/// The flags that name the documents.
struct Data {
  Data(samples::Flags& flags, const std::string& default_context) {
    flags.add("data", file, "A UTF-8 text, or *.jsonl with a document on each line");
    flags.add("text-column", key, "The key of the texts in JSON Lines");
    flags.add("context", context, "Tokens in a block; by default " + default_context, 1);
  }

  std::vector<std::string> read() const {
    require("--data", file);
    return hub::read_texts(file, key);
  }

  fs::path file;
  std::string key = "text";
  std::optional<int64_t> context;
};

/// Weights that are not trained need no more bits than their products use.
DType frozen_dtype(const training::AcceleratorOptions& options) {
  return options.precision == DType::BF16 ? DType::BF16 : DType::F32;
}

struct LoraFlags {
  explicit LoraFlags(samples::Flags& flags) {
    flags.add("lora-rank", rank, "Trains only LoRA adapters of this rank, and writes those", 1);
    flags.add("lora-alpha", alpha, "They are scaled by alpha over the rank; by default twice the rank");
    flags.add("lora-dropout", dropout, "Of their inputs; by default none");
    flags.add("lora-targets", targets,
              "Layers such as q_proj,v_proj; by default all linear ones but the head");
  }

  void check(const fs::path& model) const {
    if (!rank && (alpha || dropout || !targets.empty())) fail("the other --lora flags need --lora-rank");
    if (rank && (model.empty() || fs::exists(model / "adapter_config.json")))
      fail(
          "--lora-rank needs a whole pretrained model as --model; `language_model merge` makes one of "
          "adapters");
  }

  hub::LoraConfig config(const fs::path& model, const lm::Family& family) const {
    hub::LoraConfig result = {.r = *rank,
                              .lora_alpha = alpha.value_or(2.0 * *rank),
                              .lora_dropout = dropout.value_or(0),
                              .base_model_name_or_path = fs::canonical(model),
                              .task_type = "CAUSAL_LM",
                              .fan_in_fan_out = !family.files.transposed.empty()};
    std::istringstream names(targets);
    for (std::string name; std::getline(names, name, ',');) result.target_modules.push_back(name);
    // The loss uses the head's weight without calling the layer.
    if (std::ranges::count(result.target_modules, "lm_head") > 0) fail("--lora-targets cannot have lm_head");
    return result;
  }

  std::optional<int64_t> rank;
  std::optional<double> alpha;
  std::optional<double> dropout;
  std::string targets;
};

/// Of the start of each frozen weight. Checkpoints of adapters do not hold the model, so this tells when it
/// is another.
uint64_t fingerprint(const nn::Module& model) {
  samples::Checksum sum;
  for (const Tensor& weight : model.parameters()) {
    for (const float value : weight.detach().flatten().slice(0, 0, 256).to(DType::BF16).to_vector<float>())
      sum.add(std::bit_cast<int32_t>(value));
  }
  return sum.value;
}

int train(int argc, char** argv) {
  fs::path base;
  bool checkpoint_activations = false;
  samples::Flags flags(
      "language_model train",
      "Tunes all weights or LoRA adapters, or without --model trains a small byte-level Llama from scratch.");
  Data data(flags, "the model's, but at most 512");
  samples::TrainCommand command(flags, "blocks", "0.00005, or 0.0003 for adapters, or 0.001 from scratch");
  LoraFlags adapters(flags);
  flags.add("base", base, kBaseHelp);
  flags.add("checkpoint-activations", checkpoint_activations,
            "Save memory by computing each block again in backward");

  const auto run = [&](training::Accelerator& accelerator) {
    const fs::path& folder = command.settings.model;
    adapters.check(folder);
    if (!base.empty()) require("--model", folder);
    const std::vector<std::string> documents = data.read();
    const lm::TextModel loaded =
        folder.empty()
            ? lm::small_byte_level_model()
            : lm::load_folder(folder, adapters.rank ? frozen_dtype(command.options) : DType::F32, base);
    lm::Model& model = *loaded.model;
    model.checkpoint_activations = checkpoint_activations;
    model.to(accelerator.device());
    const int64_t context = data.context.value_or(std::min<int64_t>(model.sizes.context, 512));
    const auto blocks = std::make_shared<const lm::Blocks>(documents, loaded, context, /*packs=*/true);

    std::optional<hub::Lora> lora;
    samples::Checksum sum = {blocks->checksum()};
    if (!folder.empty()) sum.add_file(loaded.source / "config.json");
    std::string description =
        joined("blocks of ", context, " tokens, which with the configuration have the checksum ", std::hex,
               sum.value);
    if (adapters.rank) {
      const hub::LoraConfig& config = lora.emplace(model, adapters.config(folder, loaded.family)).config();
      description +=
          joined(", and adapters with alpha ", config.lora_alpha, " and dropout ", config.lora_dropout,
                 " on a model with the checksum ", std::hex, fingerprint(model));
    }
    const auto save = [&](const fs::path& out) {
      if (!lora) return loaded.save(out);
      loaded.tokenizer.save_pretrained(out);
      lora->save_pretrained(out);
    };
    const double whole_model_lr = folder.empty() ? 1e-3 : 5e-5;
    const data::DataLoaderOptions loader = {.collate_fn = lm::collate};
    const samples::Task task = {
        .trained = lora ? static_cast<nn::Module&>(*lora) : model,
        .data = blocks,
        .loader = loader,
        .loss = std::bind_front(lm::batch_loss, std::cref(model)),
        .default_lr = lora ? 3e-4 : whole_model_lr,
        .noun = "blocks",
        .notice = lora ? "Those are the adapters; the model is frozen.\n" : "",
        .logged = {{"context", context}, {"lora_rank", adapters.rank.value_or(0)}},
        .describe = [&](const samples::Indices& trained) { return joined(trained.size(), ' ', description); },
        .save = save};
    return samples::fine_tune(accelerator, task, command.settings);
  };
  return flags.run(argc, argv, [&] { return command.run(run); });
}

/// The flags of the commands that only run a model.
struct Inference {
  explicit Inference(samples::Flags& flags) {
    samples::add_model_flags(flags, folder, options);
    flags.add("base", base, kBaseHelp);
  }

  lm::TextModel load(Device device) const {
    require("--model", folder);
    lm::TextModel loaded = lm::load_folder(folder, frozen_dtype(options), base);
    loaded.model->to(device);
    return loaded;
  }

  fs::path folder;
  fs::path base;
  training::AcceleratorOptions options;
};

int score(int argc, char** argv) {
  data::DataLoaderOptions loader = {.collate_fn = lm::collate};
  samples::Flags flags("language_model score", "Prints the mean loss per predicted token on its last line.");
  Inference inference(flags);
  Data data(flags, "the model's");
  flags.add("batch-size", loader.batch_size, "Blocks per rank at a time", 1);

  return flags.run(argc, argv, [&] {
    const std::vector<std::string> documents = data.read();
    const training::Accelerator accelerator(inference.options);
    const lm::TextModel loaded = inference.load(accelerator.device());
    const auto blocks = std::make_shared<const lm::Blocks>(
        documents, loaded, data.context.value_or(loaded.model->sizes.context), /*packs=*/false);
    const auto [loss, tokens] = samples::score(accelerator, blocks, loader,
                                               std::bind_front(lm::batch_loss, std::cref(*loaded.model)));
    samples::print_score(accelerator,
                         joined("Documents: ", documents.size(), ". Blocks: ", blocks->size(),
                                ". Predicted tokens: ", tokens, ". Mean loss per token:"),
                         loss);
    return 0;
  });
}

/// The text that `output` adds to the prompt. Decoded alone, it would lose its first space in Llama 2's
/// tokenizer.
std::string continuation(const hub::Tokenizer& tokenizer, Ids ids, const Ids& output,
                         const hub::DecodeOptions& options) {
  const std::string start = tokenizer.decode(ids, options);
  ids.insert(ids.end(), output.begin(), output.end());
  const std::string whole = tokenizer.decode(ids, options);
  return whole.starts_with(start) ? whole.substr(start.size()) : tokenizer.decode(output, options);
}

/// Says which of the folder's wishes for generating would change even greedy output.
void mention_unused_settings(const fs::path& file) {
  const hub::Config wishes = fs::exists(file) ? hub::Config(file) : hub::Config();
  for (const auto& [key, neutral] :
       {std::pair{"repetition_penalty", 1.0}, {"no_repeat_ngram_size", 0}, {"num_beams", 1}}) {
    if (wishes.get(key, neutral) != neutral)
      std::cerr << file.string() << " sets " << key << ", which is not applied.\n";
  }
}

int generate(int argc, char** argv) {
  hub::GenerationConfig config;
  std::optional<double> temperature;
  std::string prompt;
  int64_t seed = 0;
  int64_t batch_size = 1;
  bool keep_special_tokens = false;
  samples::Flags flags("language_model generate",
                       "Continues each line of standard input, and prints the new text on one line.");
  Inference inference(flags);
  flags.add("prompt", prompt, "Continues this text instead, and keeps the line breaks");
  flags.add("max-new-tokens", config.max_new_tokens, "An output is cut off after these", 1);
  flags.add("temperature", temperature,
            "Samples with it; by default, and at 0, the likeliest token is taken");
  flags.add("top-k", config.top_k, "Samples from so many of the likeliest tokens; 0 is no limit");
  flags.add("top-p", config.top_p, "Samples from the fewest tokens that have this much of the probability");
  flags.add("seed", seed, "Seeds the sampling");
  flags.add("batch-size", batch_size, "Lines that are read before any is answered", 1);
  flags.add("keep-special-tokens", keep_special_tokens, "Print <|endoftext|> and the like");

  return flags.run(argc, argv, [&] {
    inference.options.seed = seed;
    inference.options.group = dist::ProcessGroup();
    const training::Accelerator accelerator(inference.options);
    const lm::TextModel loaded = inference.load(accelerator.device());
    mention_unused_settings(loaded.source / "generation_config.json");
    config.do_sample = temperature ? *temperature != 0 : config.top_k != 0 || config.top_p != 1;
    config.temperature = temperature.value_or(1);
    config.eos_token_id = loaded.ends;
    config.max_length = loaded.model->sizes.context;

    int64_t unfinished = 0;
    const auto encode = [&](const std::string& text) {
      Ids ids = loaded.tokenizer.encode(text, {.max_length = config.max_length});
      if (std::ssize(ids) == config.max_length)
        fail("the prompt fills the model's ", ids.size(), " positions; shorten it");
      return ids;
    };
    const auto answer = [&](const std::vector<Ids>& prompts) {
      const auto autocast = accelerator.autocast();
      const std::vector<Ids> outputs =
          hub::generate(std::bind_front(&lm::Model::next_logits, loaded.model.get()), prompts,
                        accelerator.device(), config);
      std::vector<std::string> answers;
      for (size_t i = 0; i < outputs.size(); ++i) {
        unfinished += std::ranges::count(loaded.ends, outputs[i].back()) == 0;
        answers.push_back(continuation(loaded.tokenizer, prompts[i], outputs[i],
                                       {.skip_special_tokens = !keep_special_tokens}));
      }
      return answers;
    };
    if (samples::LineReader lines(std::cin); prompt.empty()) {
      samples::answer_lines(lines, std::cout, batch_size, encode, answer);
    } else if (!(std::cout << answer({encode(prompt)})[0] << std::endl)) {
      fail("cannot write the output");
    }
    if (unfinished > 0)
      std::cerr << "Outputs cut off by --max-new-tokens or by the model's context: " << unfinished << ".\n";
    return 0;
  });
}

int tokenize(int argc, char** argv) {
  fs::path folder;
  samples::Flags flags("language_model tokenize", "Prints the token ids of each line of standard input.");
  flags.add("model", folder, "A Hugging Face folder");
  fs::path base;
  flags.add("base", base, kBaseHelp);
  return flags.run(argc, argv, [&] {
    require("--model", folder);
    samples::tokenize_lines(samples::LineReader(std::cin), std::cout,
                            hub::Tokenizer(lm::locate(folder, base).tokenizer));
    return 0;
  });
}

int merge(int argc, char** argv) {
  fs::path folder;
  fs::path base;
  fs::path out;
  samples::Flags flags("language_model merge",
                       "Writes a whole model in fp32, with LoRA adapters merged into it.");
  flags.add("model", folder, "A folder of adapters");
  flags.add("base", base, kBaseHelp);
  flags.add("out", out, "A new or empty folder");
  return flags.run(argc, argv, [&] {
    require("--model", folder);
    require("--out", out);
    if (fs::exists(out) && !fs::is_empty(out)) fail(out.string(), " is not empty; choose another folder");
    lm::load_folder(folder, DType::F32, base).save(out);
    return 0;
  });
}

}  // namespace

int main(int argc, char** argv) {
  return samples::run_command(
      argc, argv, "language_model", kUsage,
      {{"train", train}, {"score", score}, {"generate", generate}, {"tokenize", tokenize}, {"merge", merge}});
}
