#include "folder.h"

#include "common/fail.h"

namespace lm {

using namespace lockstep;
namespace fs = std::filesystem;
using samples::fail;

namespace {

const Family& read_family(const hub::Config& file) {
  if (!file.contains("model_type")) file.refuse("model_type", R"("gpt2" or "llama")");
  const Family& family = file.choice("model_type", {"gpt2", "llama"}) == "gpt2" ? gpt2() : llama();
  for (const std::string& name : file.get<std::vector<std::string>>("architectures")) {
    if (name != family.architecture && name != "GPT2Model" && name != "LlamaModel")
      file.refuse("architectures", family.architecture);
  }
  for (const char* key : {"quantization_config", "pruned_heads", "auto_map", "sliding_window"}) {
    if (file.contains(key)) file.refuse(key, "absent, since it is not supported");
  }
  file.expect("is_causal", true);
  return family;
}

hub::Weights open_weights(const fs::path& folder, const Family& family, const Sizes& s) {
  hub::Weights weights(folder);
  for (const std::string& name : weights.names()) {
    // Older files also hold the causal mask and the rotary frequencies, and some have no prefix.
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name.ends_with(".inv_freq"))
      weights.erase(name);
    if (!name.starts_with(family.prefix) && !name.starts_with("lm_head."))
      weights.rename(name, family.prefix + name);
  }
  // Wrong sizes must not get as far as taking all the memory there is.
  if (s.width * (s.vocabulary + s.layers * 2 * (s.heads * s.head_width + s.inner_width)) > weights.numel())
    fail("the weights in ", folder.string(), " are too small for the model that config.json describes");
  return weights;
}

TextModel load_whole(const fs::path& folder, DType dtype, const fs::path& tokenizer_folder) {
  hub::Config file(folder / "config.json");
  const Family& family = read_family(file);
  const Sizes sizes = family.read_sizes(file);
  const hub::Weights weights = open_weights(folder, family, sizes);
  // As in `transformers`, a stored head that differs from the table is untied, whatever the configuration
  // says.
  if (weights.contains(family.table) && weights.contains("lm_head.weight") &&
      !weights.equal(family.table, "lm_head.weight"))
    file.set("tie_word_embeddings", false);
  const hub::Tokenizer tokenizer(tokenizer_folder);
  if (tokenizer.size() > sizes.vocabulary) {
    fail(tokenizer_folder.string(), ": the tokenizer has ", tokenizer.size(), " tokens but the model only ",
         sizes.vocabulary, ", so they do not belong together");
  }
  const nn::SkipInit skip_init;
  TextModel loaded = {family, file, family.build(file, dtype), tokenizer, hub::read_eos_token_id(folder),
                      folder};
  std::erase_if(loaded.ends, [&](int64_t id) { return id < 0 || id >= sizes.vocabulary; });
  weights.load_into(*loaded.model, family.files);
  loaded.model->eval();
  return loaded;
}

}  // namespace

void TextModel::save(const fs::path& folder) const {
  hub::Config file = config;
  file.set("architectures", std::vector<std::string>{family.architecture});
  tokenizer.save_pretrained(folder);
  hub::save_pretrained(*model, file, folder, family.files);
}

TextModel small_byte_level_model() {
  constexpr int64_t kEndOfText = 256;
  const std::map<std::string, int64_t> numbers = {
      {"vocab_size", kEndOfText + 1}, {"bos_token_id", kEndOfText},
      {"eos_token_id", kEndOfText},   {"max_position_embeddings", 256},
      {"num_hidden_layers", 4},       {"num_attention_heads", 4},
      {"hidden_size", 128},           {"intermediate_size", 384}};
  hub::Config file;
  for (const auto& [key, number] : numbers) file.set(key, number);
  file.set("model_type", "llama");
  return {llama(), file, llama().build(file, DType::F32), {}, {kEndOfText}};
}

Places locate(const fs::path& folder, const fs::path& base) {
  if (!fs::exists(folder / "adapter_config.json")) {
    if (!base.empty())
      fail("--base is for a folder of adapters, but ", folder.string(), " has no adapter_config.json");
    return {folder, folder};
  }
  fs::path whole = base;
  if (whole.empty())
    whole = hub::Config(folder / "adapter_config.json").get<std::string>("base_model_name_or_path");
  if (!fs::is_directory(whole))
    fail(folder.string(), " holds adapters for '", whole.string(),
         "', which is not a folder here; name that model's folder with --base");
  return {whole, fs::exists(folder / "tokenizer.json") ? folder : whole, folder};
}

TextModel load_folder(const fs::path& folder, DType dtype, const fs::path& base) {
  const Places places = locate(folder, base);
  if (places.adapters.empty()) return load_whole(folder, dtype, folder);
  TextModel loaded = load_whole(places.model, DType::F32, places.tokenizer);
  hub::Lora::from_pretrained(*loaded.model, folder).merge_and_unload();
  loaded.model->unfreeze();
  return loaded;
}

}  // namespace lm
