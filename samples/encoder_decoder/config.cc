#include "config.h"

#include <array>

#include <nlohmann/json.hpp>

#include "files.h"

namespace t5 {

namespace fs = std::filesystem;
using Json = nlohmann::json;

namespace {

constexpr int kMaxDepth = 32;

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

std::string shown(const Json& value) {
  const std::string text = value.dump(-1, ' ', true);
  return text.size() <= 60 ? text : text.substr(0, 60) + "...";
}

/// The parser's own callback could count this, but makes a list of objects take quadratic time.
int depth_of(std::string_view json) {
  int depth = 0;
  int deepest = 0;
  bool in_string = false;
  for (size_t i = 0; i < json.size(); ++i) {
    const char c = json[i];
    if (c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (!in_string && (c == '[' || c == '{')) deepest = std::max(deepest, ++depth);
    if (!in_string && (c == ']' || c == '}')) --depth;
  }
  return deepest;
}

/// A file that holds one JSON object. An entry that is null counts as absent.
class Document {
 public:
  explicit Document(const fs::path& file, int64_t limit_mib = 4)
      : name_(file.string()), text_(read_file(file, limit_mib)) {
    if (text_.find('\0') != std::string::npos)
      fail(name_, " is not UTF-8 text (it may be UTF-16); save it as UTF-8");
    if (depth_of(text_) > kMaxDepth) fail(name_, " is nested more than ", kMaxDepth, " levels deep");
    try {
      root_ = Json::parse(text_);
    } catch (const Json::exception& error) {
      const std::string_view cause = error.what();
      fail(name_, " is not valid JSON: ", cause.substr(cause.find(' ') + 1, 200));
    }
    if (!root_.is_object()) fail(name_, " must hold one JSON object, not ", shown(root_));
  }

  const std::string& name() const { return name_; }
  const std::string& text() const { return text_; }
  const Json& root() const { return root_; }

  Json get(const char* key, const Json& otherwise = {}) const {
    const auto found = root_.find(key);
    return found == root_.end() || found->is_null() ? otherwise : *found;
  }

  int64_t integer(const char* key, int64_t otherwise, int64_t least, int64_t most) const {
    const Json value = get(key, otherwise);
    if (!value.is_number_integer() || value.get<double>() < least || value.get<double>() > most)
      refuse(key, "a whole number from " + std::to_string(least) + " to " + std::to_string(most));
    return value.get<int64_t>();
  }

  double fraction(const char* key, double otherwise) const {
    const Json value = get(key, otherwise);
    if (!value.is_number() || value < 0.0 || value >= 1.0) refuse(key, "a number from 0 to below 1");
    return value.get<double>();
  }

  bool boolean(const char* key, bool otherwise) const {
    const Json value = get(key, otherwise);
    if (!value.is_boolean()) refuse(key, "true or false");
    return value.get<bool>();
  }

  void expect(const char* key, const Json& value) const {
    if (get(key, value) != value) refuse(key, shown(value));
  }

  [[noreturn]] void refuse(const char* key, const std::string& wanted) const {
    fail(name_, ": ", key, " must be ", wanted, ", not ", shown(get(key)));
  }

 private:
  std::string name_;
  std::string text_;
  Json root_;
};

void check_architecture(const Document& file) {
  const char* supported = "only T5 and T5 v1.1 / FLAN-T5 for conditional generation are supported";
  const Json type = file.get("model_type");
  if (type.is_null()) fail(file.name(), " has no model_type; ", supported, ", whose model_type is \"t5\"");
  if (type != "t5") fail(file.name(), " describes a ", shown(type), " model; ", supported);
  for (const Json& name : file.get("architectures")) {
    if (name != "T5ForConditionalGeneration" && name != "T5WithLMHeadModel" && name != "T5Model")
      fail(file.name(), " describes a ", shown(name), "; ", supported);
  }
}

/// `token` is a string, or an object with one as its "content".
AddedToken added_token(const Document& file, const Json& token, const Json& id = {}) {
  const Json& text = token.contains("content") ? token["content"] : token;
  if (!text.is_string()) fail(file.name(), " adds the token ", shown(token), ", which is not text");
  return {file.name(), text, id.is_number_integer() ? std::optional(id.get<int64_t>()) : std::nullopt};
}

void add_special_tokens(const Document& file, std::vector<AddedToken>& tokens) {
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const Json& token : file.get(key)) tokens.push_back(added_token(file, token));
  }
  for (const char* key :
       {"pad_token", "eos_token", "unk_token", "bos_token", "sep_token", "cls_token", "mask_token"}) {
    if (const Json token = file.get(key); !token.is_null()) tokens.push_back(added_token(file, token));
  }
}

}  // namespace

Config small_byte_level_config() {
  return {.vocab_size = 384,
          .d_model = 128,
          .d_kv = 32,
          .d_ff = 512,
          .num_layers = 2,
          .num_decoder_layers = 2,
          .num_heads = 4};
}

Config read_config(const fs::path& path) {
  const Document file(path);
  check_architecture(file);

  Config config{.source = file.text()};
  for (const auto& [key, field, least, most] : kSizes) {
    if (field == &Config::num_decoder_layers) config.num_decoder_layers = config.num_layers;
    config.*field = file.integer(key, config.*field, least, most);
  }
  if (config.relative_attention_max_distance <= config.relative_attention_num_buckets / 2)
    file.refuse("relative_attention_max_distance", "more than half of relative_attention_num_buckets");
  config.dropout_rate = file.fraction("dropout_rate", config.dropout_rate);
  config.layer_norm_epsilon = file.fraction("layer_norm_epsilon", config.layer_norm_epsilon);

  const Json feed_forward = file.get("feed_forward_proj", "relu");
  config.gated_gelu = feed_forward == "gated-gelu";
  if (!config.gated_gelu && feed_forward != "relu")
    file.refuse("feed_forward_proj", R"("relu" or "gated-gelu")");
  file.expect("dense_act_fn", config.gated_gelu ? "gelu_new" : "relu");
  file.expect("is_gated_act", config.gated_gelu);

  config.tie_word_embeddings = file.boolean("tie_word_embeddings", true);
  config.scale_decoder_outputs = file.boolean("scale_decoder_outputs", config.tie_word_embeddings);
  file.expect("pad_token_id", kPad);
  file.expect("decoder_start_token_id", kPad);
  if (file.get("eos_token_id") != Json::array({kEnd})) file.expect("eos_token_id", kEnd);
  return config;
}

std::string to_json(const Config& config) {
  Json json = config.source.empty() ? Json::object() : Json::parse(config.source);
  for (const Size& size : kSizes) json[size.key] = config.*size.field;
  json.update({{"model_type", "t5"},
               {"architectures", Json::array({"T5ForConditionalGeneration"})},
               {"is_encoder_decoder", true},
               {"dropout_rate", config.dropout_rate},
               {"layer_norm_epsilon", config.layer_norm_epsilon},
               {"feed_forward_proj", config.gated_gelu ? "gated-gelu" : "relu"},
               {"tie_word_embeddings", config.tie_word_embeddings},
               {"scale_decoder_outputs", config.scale_decoder_outputs},
               {"pad_token_id", kPad},
               {"decoder_start_token_id", kPad},
               {"eos_token_id", kEnd}});
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (json.contains(key)) json[key] = "float32";
  }
  return json.dump(2) + '\n';
}

TokenizerConfig read_tokenizer_config(const fs::path& folder) {
  TokenizerConfig config;
  const auto names_byt5 = [](const Document& file) { return file.get("tokenizer_class") == "ByT5Tokenizer"; };
  config.byte_level = names_byt5(Document(folder / "config.json"));
  if (const fs::path path = folder / "tokenizer_config.json"; fs::exists(path)) {
    const Document file(path);
    config.byte_level |= names_byt5(file);
    config.extra_ids = file.integer("extra_ids", config.extra_ids, 0, 10000);
    config.clean_up_tokenization_spaces = file.boolean("clean_up_tokenization_spaces", false);
    const Json by_id = file.get("added_tokens_decoder");
    for (const auto& entry : by_id.items())
      config.added_tokens.push_back(
          added_token(file, entry.value(), Json::parse(entry.key(), nullptr, false)));
    add_special_tokens(file, config.added_tokens);
  }
  if (const fs::path path = folder / "special_tokens_map.json"; fs::exists(path))
    add_special_tokens(Document(path), config.added_tokens);
  if (const fs::path path = folder / "added_tokens.json"; fs::exists(path)) {
    const Document file(path);
    for (const auto& entry : file.root().items())
      config.added_tokens.push_back(added_token(file, entry.key(), entry.value()));
  }
  if (const fs::path path = folder / "tokenizer.json"; fs::exists(path)) {
    const Document file(path, 64);
    for (const Json& token : file.get("added_tokens"))
      config.added_tokens.push_back(added_token(file, token, token.contains("id") ? token["id"] : Json()));
  }
  return config;
}

}  // namespace t5
