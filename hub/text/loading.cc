// From a folder's files to a tokenizer's stages. Since its version 5, `transformers` takes only the
// vocabulary and the special tokens from the files of GPT2Tokenizer, LlamaTokenizer and T5Tokenizer, and
// brings the other stages itself. For the same ids, so do we.

#include <algorithm>
#include <set>

#include <lockstep/core/io/atomic_file.h>
#include <lockstep/core/io/files.h>
#include <lockstep/hub/text/loading.h>
#include <lockstep/hub/text/spiece.h>
#include <lockstep/hub/text/unicode.h>

namespace lockstep::detail {
namespace {

constexpr const char* kDescription = "tokenizer.json";
constexpr const char* kSettings = "tokenizer_config.json";
constexpr const char* kSpiece = "spiece.model";
constexpr const char* kAddedTokens = "added_tokens.json";
constexpr const char* kSpecialTokens = "special_tokens_map.json";
constexpr const char* kVocabulary = "vocab.json";
constexpr const char* kMerges = "merges.txt";
constexpr std::array kFilesThatGiveIds = {kDescription,   kSettings,   kSpiece, kAddedTokens,
                                          kSpecialTokens, kVocabulary, kMerges};
constexpr std::array kFilesPassedOn = {"chat_template.jinja", "generation_config.json"};

/// Such as "T5", for T5TokenizerFast.
std::string family_of(const Json& settings, const Json& model_config) {
  const auto name =
      member_or(settings, "tokenizer_class", member_or<std::string>(model_config, "tokenizer_class", ""));
  const Json& type = member(model_config, "model_type");
  if (name.empty()) return type == "gpt2" ? "GPT2" : type == "t5" || type == "mt5" ? "T5" : "";
  if (name.starts_with("CodeLlama")) return "Llama";
  return name.starts_with("MT5") ? "T5" : name.substr(0, name.find("Tokenizer"));
}

/// The stage of that type, which may be within a Sequence, or null.
Json find_stage(const Json& stage, const char* list, const char* type) {
  if (type_of(stage) == type) return stage;
  for (const Json& part : member(stage, list)) {
    if (Json found = find_stage(part, list, type); !found.is_null()) return found;
  }
  return {};
}

class TokenizerBuilder {
 public:
  TokenizerBuilder(TokenizerStages& stages, std::filesystem::path folder)
      : stages_(stages), folder_(std::move(folder)) {}

  void build(const Json& model_config) {
    in_file(kSettings, [&] {
      settings_ = parsed(kSettings);
      family_ = family_of(settings_, model_config);
      if (member_or(settings_, "split_special_tokens", false)) fail("split_special_tokens is not supported");
      stages_.cleans_up_spaces = member_or(settings_, "clean_up_tokenization_spaces", false);
      const Json& extra_ids = member(settings_, "extra_ids");
      if (!extra_ids.is_null() && !(extra_ids.is_number_unsigned() && extra_ids <= 10000))
        fail("extra_ids must be a whole number from 0 to 10000, not ", shown(extra_ids));
      extra_ids_ = member_or<int64_t>(settings_, "extra_ids", 100);
    });
    family_ == "ByT5" ? use_byt5() : use_description();
    add_tokens();
    if (family_ == "T5" || family_ == "ByT5") {
      stages_.prefix = {};
      stages_.suffix = {end_token_};
    }
  }

 private:
  /// Errors in `work` get the file's name.
  template <class Work>
  void in_file(const char* name, const Work& work) const {
    const std::string path = folder_ / name;
    try {
      work();
    } catch (const Json::exception& error) {
      const std::string_view cause = error.what();
      fail(path, ": an entry is missing or has the wrong type: ", cause.substr(cause.find(' ') + 1, 200));
    } catch (const OutOfMemoryError&) {
      throw;
    } catch (const Error& error) {
      fail(path, ": ", error.what());
    }
  }

  bool has(const char* name) const { return stages_.files.contains(name); }

  Json parsed(const char* name) const {
    if (!has(name)) return Json::object();
    Json root = parse_json("it", stages_.files.at(name));
    if (!root.is_object()) fail("it must hold one JSON object, not ", shown(root));
    return root;
  }

  void use_byt5() {
    constexpr int kFirstByte = 3;
    for (int byte = 0; byte < 256; ++byte)
      stages_.vocabulary.add(std::string(1, static_cast<char>(byte)), kFirstByte + byte);
    use_stages({});
    stages_.model = [](std::string_view word, TokenIds& ids) {
      for (const uint8_t byte : word) ids.push_back(kFirstByte + byte);
    };
    stages_.decoder = [fuse = make_decoder({{"type", "Fuse"}})](std::vector<std::string>& tokens) {
      fuse(tokens);
      tokens[0] = replace_invalid_utf8(tokens[0], "");
    };
    stages_.ends_once = true;
    int id = 0;
    for (const char* token : {"<pad>", "</s>", "<unk>"})
      add({{"content", token}, {"special", true}, {"lstrip", true}, {"rstrip", true}}, id++);
    for (int n = 0; n < 125; ++n) add(sentinel(n));
  }

  void use_description() {
    const char* name = has(kDescription) ? kDescription : has(kSpiece) ? kSpiece : kVocabulary;
    if (!has(name) || (name == kVocabulary && !has(kMerges))) {
      fail(folder_.string(), " has neither ", kDescription, " nor ", kSpiece, " nor ", kVocabulary, " with ",
           kMerges, "; copy them from the model that this one was trained from. ",
           "If it has only a tokenizer.model, convert that in Python: "
           "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)");
    }
    if (name != kDescription) family_ = name == kSpiece ? "T5" : "GPT2";
    in_file(name, [&] {
      description_ =
          name == kSpiece ? describe_spiece_model(stages_.files.at(kSpiece), extra_ids_) : parsed(name);
      if (name == kVocabulary)
        description_ = {{"model", {{"vocab", description_}, {"merges", listed_merges()}}}};
      // Also where the class replaces them, so that no unknown stage passes without a word.
      use_stages(description_);
      use_post_processor(member(description_, "post_processor"));
      Json& model = description_.at("model");
      if (const Json own = stages_of_class(model); !own.is_null()) use_stages(own);
      use_model(model);
      // `transformers` writes such a file, without a word, for a folder that has lost its vocabulary.
      if (stages_.vocabulary.size() <= std::ssize(member(description_, "added_tokens")) &&
          stages_.vocabulary.size() < 8)
        fail(
            "its vocabulary has only special tokens; copy the file from the model that this one was trained "
            "from");
    });
  }

  Json listed_merges() const {
    Json merges = Json::array();
    std::istringstream lines(replaced(stages_.files.at(kMerges), "\r\n", "\n"));
    for (std::string line; std::getline(lines, line);) {
      if (!line.empty() && !line.starts_with("#version")) merges.push_back(line);
    }
    return merges;
  }

  void use_stages(const Json& description) {
    stages_.normalizer = make_normalizer(member(description, "normalizer"));
    stages_.pre_tokenizer = make_pre_tokenizer(member(description, "pre_tokenizer"));
    stages_.decoder = make_decoder(member(description, "decoder"));
  }

  void use_model(const Json& model) {
    // The first files have no type here.
    const std::string type = model.contains("type")         ? type_of(model)
                             : model.contains("merges")     ? "BPE"
                             : model.at("vocab").is_array() ? "Unigram"
                                                            : "WordPiece";
    if (type != "BPE" && type != "Unigram") refuse_stage("model", {{"type", type}});
    stages_.model = (type == "BPE" ? make_bpe : make_unigram)(model, stages_.vocabulary);
    if (type == "BPE") stages_.cleans_up_spaces = false;
  }

  /// Null if the class goes by the file. It also gives `model` the class's options.
  Json stages_of_class(Json& model) {
    const auto metaspace = [](const char* scheme, bool split) {
      return Json{
          {"type", "Metaspace"}, {"replacement", "\u2581"}, {"prepend_scheme", scheme}, {"split", split}};
    };
    if (family_ == "T5") {
      model["byte_fallback"] = false;
      return {{"normalizer", find_stage(member(description_, "normalizer"), "normalizers", "Precompiled")},
              {"pre_tokenizer",
               {{"type", "Sequence"},
                {"pretokenizers", Json::array({{{"type", "WhitespaceSplit"}}, metaspace("always", true)})}}},
              {"decoder", metaspace("always", true)}};
    }
    const bool is_byte_level =
        !find_stage(member(description_, "pre_tokenizer"), "pretokenizers", "ByteLevel").is_null();
    if (family_ == "Llama" && is_byte_level) family_.clear();  // some Llama 3 folders name the wrong class
    const bool is_llama = family_ == "Llama";
    if (family_ != "GPT2" && !is_llama) return {};
    model.update({{"unk_token", nullptr},
                  {"fuse_unk", is_llama},
                  {"byte_fallback", is_llama},
                  {"ignore_merges", false}});
    const bool adds_space = member_or(settings_, "add_prefix_space", is_llama);
    if (!is_llama)
      return {{"pre_tokenizer", {{"type", "ByteLevel"}, {"add_prefix_space", adds_space}}},
              {"decoder", {{"type", "ByteLevel"}}}};
    const Json decoders = {{{"type", "Replace"}, {"pattern", {{"String", "\u2581"}}}, {"content", " "}},
                           {{"type", "ByteFallback"}},
                           {{"type", "Fuse"}},
                           {{"type", "Strip"}, {"content", " "}, {"start", adds_space ? 1 : 0}, {"stop", 0}}};
    const char* scheme = member_or(settings_, "legacy", false) ? "always" : "first";
    return {{"pre_tokenizer", metaspace(adds_space ? scheme : "never", false)},
            {"decoder", {{"type", "Sequence"}, {"decoders", decoders}}}};
  }

  void use_post_processor(const Json& description) {
    const std::string type = type_of(description);
    if (type.empty() || type == "ByteLevel") return;  // which changes only offsets
    if (type == "Sequence") {
      for (const Json& part : description.at("processors")) use_post_processor(part);
      return;
    }
    if (type != "TemplateProcessing") refuse_stage("post-processor", description);
    int texts = 0;
    TokenIds before;
    for (const Json& item : description.at("single")) {
      if (item.contains("Sequence")) {
        ++texts;
        continue;
      }
      for (const Json& id : description.at("special_tokens")
                                .at(item.at("SpecialToken").at("id").get<std::string>())
                                .at("ids")) {
        if (!id.is_number_unsigned() || id > INT32_MAX) fail("the template has the id ", shown(id));
        (texts == 0 ? before : stages_.suffix).push_back(id);
      }
    }
    if (texts != 1) fail("a template that does not have the text exactly once is not supported");
    stages_.prefix.insert(stages_.prefix.begin(), before.begin(), before.end());
  }

  void add(const Json& token, const Json& id = {}) {
    stages_.added.add(token, id, stages_.vocabulary, stages_.normalizer);
  }

  static Json content_of(const Json& token) { return token.is_object() ? member(token, "content") : token; }

  /// The tokens that have a role, such as `eos_token`, each once and in the order in which they get ids.
  static std::vector<Json> tokens_with_roles(const Json& named) {
    constexpr std::array kFirst{"bos_token", "eos_token", "unk_token", "sep_token",
                                "pad_token", "cls_token", "mask_token"};
    std::vector<Json> tokens;
    for (const char* key : kFirst) {
      if (!member(named, key).is_null()) tokens.push_back(named[key]);
    }
    for (const auto& [key, token] : named.items()) {
      // CodeLlama's fill_token only marks a place in a prompt, and is not in its vocabulary.
      const bool is_role = key.ends_with("_token") && key != "fill_token" && token.is_string();
      if (is_role && std::ranges::find(kFirst, key) == kFirst.end()) tokens.push_back(token);
    }
    return tokens;
  }

  std::vector<Json> special_tokens_without_roles(const Json& named) const {
    std::vector<Json> tokens;
    for (const char* key : {"additional_special_tokens", "extra_special_tokens"})
      tokens.insert(tokens.end(), member(named, key).begin(), member(named, key).end());
    for (int64_t n = 0; family_ == "T5" && n < extra_ids_; ++n) tokens.emplace_back(sentinel(n));
    return tokens;
  }

  void add_older_files_tokens(const std::vector<Json>& specials) {
    std::set<Json> special_texts;
    for (const Json& token : specials) special_texts.insert(content_of(token));
    const Json listed = parsed(kAddedTokens);
    for (const auto& [text, id] : listed.items())
      add({{"content", text}, {"special", special_texts.contains(text)}}, id);
  }

  /// Those with ids come first, so that the others get free ones.
  void add_tokens() {
    in_file(kSettings, [&] {
      for (const auto& [id, token] : member(settings_, "added_tokens_decoder").items())
        add(token, Json::parse(id));
    });
    in_file(kDescription, [&] {
      for (const Json& token : member(description_, "added_tokens")) add(token, member(token, "id"));
    });
    // Two older files say the same as that entry, and count only without it.
    const bool is_older = !settings_.contains("added_tokens_decoder");
    Json named = Json::object();
    if (is_older) in_file(kSpecialTokens, [&] { named = parsed(kSpecialTokens); });
    for (const Json& source : {settings_, special_tokens_of_class()})
      named.insert(source.begin(), source.end());
    const std::vector<Json> with_roles = tokens_with_roles(named);
    std::vector<Json> specials = special_tokens_without_roles(named);
    specials.insert(specials.begin(), with_roles.begin(), with_roles.end());

    if (is_older) in_file(kAddedTokens, [&] { add_older_files_tokens(specials); });
    in_file(kSettings, [&] {
      for (const Json& token : specials) add(token);
      for (const Json& token : with_roles) stages_.added.make_special(content_of(token));
      if (family_ == "T5") end_token_ = stages_.added.find(content_of(named["eos_token"]).get<std::string>());
      if (end_token_ == kNoToken) fail("the eos_token is empty");
    });
  }

  Json special_tokens_of_class() const {
    if (family_ == "T5") return {{"eos_token", "</s>"}, {"unk_token", "<unk>"}, {"pad_token", "<pad>"}};
    if (family_ == "Llama") return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
    Json tokens = Json::object();
    for (const char* key : {"bos_token", "eos_token", "unk_token"}) {
      if (family_ == "GPT2") tokens[key] = "<|endoftext|>";
    }
    return tokens;
  }

  TokenizerStages& stages_;
  std::filesystem::path folder_;
  Json settings_;
  Json description_;
  std::string family_;
  int64_t extra_ids_ = 0;
  int64_t end_token_ = 1;  ///< of a T5
};

}  // namespace

std::shared_ptr<const TokenizerStages> make_tokenizer(TokenizerFiles files, const Json& model_config,
                                                      const std::filesystem::path& folder) {
  auto stages = std::make_shared<TokenizerStages>();
  stages->files = std::move(files);
  TokenizerBuilder(*stages, folder).build(model_config);
  return stages;
}

std::shared_ptr<const TokenizerStages> load_tokenizer(const std::filesystem::path& folder) {
  check_model_folder(folder);
  return naming_out_of_memory(concat("the tokenizer of ", folder), [&] {
    TokenizerFiles files;
    const auto read = [&](const char* name) {
      if (is_present(folder / name)) files[name] = read_whole_file(folder / name, 64);
    };
    std::ranges::for_each(kFilesThatGiveIds, read);
    std::ranges::for_each(kFilesPassedOn, read);
    return make_tokenizer(std::move(files),
                          is_present(folder / "config.json") ? JsonFile(folder / "config.json").root : Json(),
                          folder);
  });
}

void save_tokenizer(const TokenizerFiles& files, const std::filesystem::path& folder) {
  for (const char* name : kFilesThatGiveIds) {
    if (!files.contains(name) && is_present(folder / name))
      fail("save_pretrained: ", folder.string(), " has another tokenizer's ", name,
           "; remove it, or choose another folder");
  }
  create_model_folder(folder);
  for (const auto& [name, bytes] : files) write_atomically("save_pretrained", folder / name, bytes);
}

}  // namespace lockstep::detail
