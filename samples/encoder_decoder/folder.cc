#include "folder.h"

#include <array>

#include "common/fail.h"

namespace t5 {

using namespace lockstep;

namespace {

struct Size {
  const char* key;
  int64_t Config::* field;
  int64_t least;
  int64_t most;
};

// The upper limits are far beyond any T5, and keep the products of sizes within 64 bits.
constexpr std::array<Size, 9> kSizes = {{
    {"vocab_size", &Config::vocab_size, 3, 1 << 22},
    {"d_model", &Config::d_model, 1, 1 << 16},
    {"d_kv", &Config::d_kv, 1, 1 << 12},
    {"d_ff", &Config::d_ff, 1, 1 << 20},
    {"num_layers", &Config::num_layers, 1, 256},
    {"num_decoder_layers", &Config::num_decoder_layers, 1, 256},
    {"num_heads", &Config::num_heads, 1, 1 << 12},
    {"relative_attention_num_buckets", &Config::relative_attention_num_buckets, 4, 1 << 12},
    {"relative_attention_max_distance", &Config::relative_attention_max_distance, 3, 1 << 24},
}};

Config read_config(const hub::Config& file) {
  if (!file.contains("model_type")) file.refuse("model_type", R"("t5" or "mt5")");
  const bool is_mt5 = file.choice("model_type", {"t5", "mt5"}) == "mt5";
  for (const std::string& name : file.get<std::vector<std::string>>("architectures")) {
    if (!name.ends_with("T5ForConditionalGeneration") && name != "T5WithLMHeadModel" &&
        !name.ends_with("T5Model"))
      file.refuse("architectures", "a T5 for conditional generation");
  }
  Config config =
      is_mt5 ? Config{.vocab_size = 250112, .d_ff = 1024, .num_layers = 8, .num_heads = 6} : Config{};
  for (const auto& [key, field, least, most] : kSizes) {
    if (field == &Config::num_decoder_layers) config.num_decoder_layers = config.num_layers;
    config.*field = file.integer(key, config.*field, least, most);
  }
  if (config.relative_attention_max_distance <= config.relative_attention_num_buckets / 2)
    file.refuse("relative_attention_max_distance", "more than half of relative_attention_num_buckets");
  config.dropout_rate = file.number("dropout_rate", config.dropout_rate, 0, 0.999);
  config.layer_norm_epsilon = file.number("layer_norm_epsilon", config.layer_norm_epsilon, 0, 1);

  const std::string kind =
      file.choice("feed_forward_proj", {is_mt5 ? "gated-gelu" : "relu", is_mt5 ? "relu" : "gated-gelu",
                                        "gelu", "silu", "gated-relu", "gated-silu"});
  config.gated = kind.starts_with("gated-");
  config.activation = samples::read_activation(
      file, "dense_act_fn", kind == "gated-gelu" ? "gelu_new" : kind.substr(kind.find('-') + 1));
  file.expect("is_gated_act", config.gated);
  config.tie_word_embeddings = file.get("tie_word_embeddings", true);
  config.scale_decoder_outputs = !is_mt5 && file.get("scale_decoder_outputs", config.tie_word_embeddings);
  file.expect("pad_token_id", kPad);
  file.expect("decoder_start_token_id", kPad);
  file.expect("eos_token_id", kEnd);
  return config;
}

}  // namespace

TextModel load_folder(const std::filesystem::path& folder) {
  const hub::Config file(folder / "config.json");
  Config config = read_config(file);
  hub::Weights weights(folder);
  // The first T5 files have this table, which no T5 has ever used.
  weights.erase("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight");
  // Since its version 5, `transformers` writes "tie_word_embeddings": true even for a head of its own.
  for (const char* table : {"shared.weight", "encoder.embed_tokens.weight"}) {
    if (config.tie_word_embeddings && weights.contains(table) && weights.contains("lm_head.weight"))
      config.tie_word_embeddings = weights.equal(table, "lm_head.weight");
  }
  // Wrong sizes must not get as far as taking all the memory there is.
  const int64_t per_layer = 4 * config.num_heads * config.d_kv + 2 * config.d_ff;
  if (config.d_model * (config.vocab_size + (config.num_layers + config.num_decoder_layers) * per_layer) >
      weights.numel())
    samples::fail("the weights in ", folder.string(),
                  " are too small for the model that config.json describes");

  const nn::SkipInit skip_init;
  TextModel loaded = {Model(config), hub::Tokenizer(folder), file};
  weights.load_into(loaded.model);
  loaded.model.eval();
  if (loaded.tokenizer.size() > config.vocab_size) {
    samples::fail(folder.string(), ": the tokenizer has ", loaded.tokenizer.size(),
                  " tokens but the model only ", config.vocab_size, ", so they do not belong together");
  }
  return loaded;
}

void save_folder(const TextModel& text_model, const std::filesystem::path& folder) {
  const Config& config = text_model.model.config;
  hub::Config file = text_model.source;
  for (const Size& size : kSizes) file.set(size.key, config.*size.field);
  const bool is_mt5 = file.get<std::string>("model_type") == "mt5";
  file.set("model_type", is_mt5 ? "mt5" : "t5");
  file.set("architectures",
           std::vector<std::string>{is_mt5 ? "MT5ForConditionalGeneration" : "T5ForConditionalGeneration"});
  file.set("dropout_rate", config.dropout_rate);
  file.set("tie_word_embeddings", config.tie_word_embeddings);
  file.set("scale_decoder_outputs", config.scale_decoder_outputs);
  file.set("layer_norm_epsilon", config.layer_norm_epsilon);
  if (!text_model.source.contains("model_type")) {
    const std::string activation =
        std::array{"relu", "gelu", "gelu_new", "silu"}[static_cast<int>(config.activation)];
    file.set("feed_forward_proj", config.gated ? "gated-gelu" : "relu");
    file.set("dense_act_fn", activation);
  }
  // `transformers` generates only by what the file says, whatever its defaults.
  file.set("is_encoder_decoder", true);
  for (const char* key : {"pad_token_id", "decoder_start_token_id"}) file.set(key, kPad);
  file.set("eos_token_id", kEnd);
  text_model.tokenizer.save_pretrained(folder);
  hub::save_pretrained(text_model.model, file, folder);
}

}  // namespace t5
