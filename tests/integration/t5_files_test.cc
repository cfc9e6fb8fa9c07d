// Folders, tokenizers and lines of text, in samples/encoder_decoder.

#include <algorithm>
#include <fstream>

#include <nlohmann/json.hpp>

#include "encoder_decoder/batches.h"
#include "encoder_decoder/files.h"
#include "encoder_decoder/folder.h"
#include "encoder_decoder/lines.h"
#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

const fs::path kReference = LOCKSTEP_TEST_DIR "/reference/t5";

/// A fresh copy of a reference model, to be changed.
fs::path copy_of(const std::string& variant) {
  const fs::path folder = fs::path(shared_folder()) / variant;
  fs::remove_all(folder);
  fs::copy(kReference / variant, folder);
  return folder;
}

fs::path with_config(const std::string& variant, const std::string& changes) {
  const fs::path folder = copy_of(variant);
  auto config = nlohmann::json::parse(t5::read_file(folder / "config.json", 1));
  config.merge_patch(nlohmann::json::parse(changes));
  t5::write_file(folder / "config.json", config.dump());
  return folder;
}

fs::path with_weights(const std::function<void(StateDict&)>& change) {
  const fs::path folder = copy_of("relu");
  StateDict weights = load_safetensors(folder / "model.safetensors");
  change(weights);
  save_safetensors(weights, folder / "model.safetensors");
  return folder;
}

Verdict is_refused(const fs::path& folder, const std::vector<std::string>& parts) {
  return throws([&] { t5::load_folder(folder); }, parts);
}

TEST(T5Tokenizer, EncodesAndDecodesAsTransformersDoes) {
  const auto cases = nlohmann::json::parse(std::ifstream(kReference / "tokens.json"));
  for (const std::string name : {"bytes", "relu", "gated"}) {
    const t5::Tokenizer tokenizer = name == "bytes" ? t5::Tokenizer() : t5::Tokenizer(kReference / name);
    for (const nlohmann::json& one : cases.at(name)) {
      SCOPED_TRACE(name + one.dump());
      const auto ids = one.at("ids").get<t5::Ids>();
      if (one.contains("text")) {
        EXPECT_EQ(tokenizer.encode(one.at("text").get<std::string>()), ids);
      }
      EXPECT_EQ(tokenizer.decode(ids), one.at("decoded").get<std::string>());
      EXPECT_EQ(tokenizer.decode(ids, true), one.at("with_special").get<std::string>());
    }
  }
}

TEST(T5Folder, IsWrittenBackWithEachTensorOnce) {
  for (const std::string variant : {"relu", "gated"}) {
    const fs::path out = fs::path(shared_folder()) / "out" / variant;
    t5::save_folder(t5::load_folder(with_config(variant, R"({"dtype": "float16", "note": "kept"})")), out);
    EXPECT_TRUE(identical(load_safetensors(out / "model.safetensors"),
                          load_safetensors(kReference / variant / "model.safetensors")));
    const auto config = nlohmann::json::parse(std::ifstream(out / "config.json"));
    EXPECT_EQ(config["dtype"], "float32");
    EXPECT_EQ(config["note"], "kept");
    EXPECT_EQ(config["tie_word_embeddings"], variant == "relu");
    EXPECT_EQ(t5::load_folder(out).tokenizer.encode("the cat"),
              t5::Tokenizer(kReference / variant).encode("the cat"));
  }
}

TEST(T5Folder, MayHoldTheSharedTableUnderOtherNamesAndTheUnusedOne) {
  const StateDict expected = t5::load_model(kReference / "relu").state_dict();
  for (const bool keeps_shared : {true, false}) {
    const t5::Model model = t5::load_model(with_weights([&](StateDict& weights) {
      for (const char* name :
           {"lm_head.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"})
        weights[name] = weights.at("shared.weight").clone();
      weights["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"] = ones({8, 3});
      if (!keeps_shared) weights.erase("shared.weight");
    }));
    EXPECT_TRUE(identical(model.state_dict(), expected));
    EXPECT_TRUE(model.lm_head.weight.is_same(model.shared.weight));
  }
}

TEST(T5Folder, MayHoldSixteenBitWeights) {
  for (const DType dtype : {F16, BF16}) {
    const t5::Model model = t5::load_model(with_weights([&](StateDict& weights) {
      for (auto& [name, weight] : weights) weight = weight.to(dtype);
    }));
    StateDict expected = t5::load_model(kReference / "relu").state_dict();
    for (auto& [name, weight] : expected) weight = weight.to(dtype).to(F32);
    EXPECT_TRUE(identical(model.state_dict(), expected));
  }
}

TEST(T5Folder, TakesAnUntiedHeadToMeanUnscaledOutputsAsOlderFilesDo) {
  const fs::path folder =
      with_config("gated", R"({"tie_word_embeddings": false, "scale_decoder_outputs": null})");
  t5::write_file(folder / "config.json", "\ufeff" + t5::read_file(folder / "config.json", 1) + "\r\n");
  EXPECT_FALSE(t5::load_model(folder).config.scale_decoder_outputs);
}

TEST(T5Folder, RefusesAWrongConfigurationByName) {
  for (const auto& [changes, part] : std::vector<std::pair<std::string, std::string>>{
           {R"({"model_type": "bart"})", "\"bart\" model"},
           {R"({"model_type": null})", "no model_type"},
           {R"({"architectures": ["T5EncoderModel"]})", "T5EncoderModel"},
           {R"({"feed_forward_proj": "gated-silu"})", "gated-silu"},
           {R"({"dense_act_fn": "gelu"})", "dense_act_fn"},
           {R"({"d_model": "8"})", "d_model must be a whole number"},
           {R"({"num_layers": 18446744073709551615})", "num_layers"},
           {R"({"num_heads": 0})", "num_heads"},
           {R"({"dropout_rate": 1})", "dropout_rate"},
           {R"({"relative_attention_max_distance": 4})", "more than half"},
           {R"({"eos_token_id": 2})", "eos_token_id must be 1"},
           {R"({"tie_word_embeddings": false})", "lm_head.weight"},
           {R"({"d_ff": 9})", "does not match config.json"},
           {R"({"num_layers": 1})", "encoder.block.1"},
           {R"({"d_model": 65536, "vocab_size": 4000000})", "too small"}}) {
    EXPECT_TRUE(is_refused(with_config("relu", changes), {"config.json", part})) << changes;
  }
}

TEST(T5Folder, RefusesDamagedFilesByName) {
  const auto with_file = [](const char* name, const std::string& bytes) {
    const fs::path folder = copy_of("relu");
    t5::write_file(folder / name, bytes);
    return folder;
  };
  EXPECT_TRUE(is_refused(with_file("config.json", "{\n\"a\": 1,}"), {"config.json", "line 2"}));
  EXPECT_TRUE(is_refused(with_file("config.json", std::string(100000, '[')), {"config.json", "nested"}));
  EXPECT_TRUE(is_refused(with_file("config.json", std::string("\xff\xfe{\0}\0", 6)), {"UTF-16"}));
  std::string many_objects = R"({"a": "\"[[", "b": [)";
  for (int i = 0; i < 200000; ++i) many_objects += "{},";
  EXPECT_TRUE(is_refused(with_file("config.json", many_objects + "{}]}"), {"no model_type"}));
  EXPECT_TRUE(is_refused(with_file("config.json", std::string(5 << 20, ' ')), {"at most 4 MiB"}));
  EXPECT_TRUE(is_refused(with_file("spiece.model", "<html>"), {"spiece.model", "damaged"}));
  EXPECT_TRUE(is_refused(with_file("added_tokens.json", R"({"<sep>": 43})"), {"<sep>"}));
  const auto with_added = [&](const std::string& token) {
    return with_file("tokenizer.json", R"({"added_tokens": [)" + token + "]}");
  };
  EXPECT_TRUE(is_refused(with_added(R"({"id": 44, "content": "<sep>"})"), {"tokenizer.json", "<sep>"}));
  EXPECT_TRUE(is_refused(with_added(R"({"id": 44, "content": "<extra_id_900>"})"), {"<extra_id_900>"}));
  EXPECT_TRUE(is_refused(with_added(R"({"id": 7, "content": "</s>"})"), {"the id 7", "is 1"}));
  EXPECT_NO_THROW(t5::Tokenizer(with_added(R"({"id": 1, "content": "</s>"})")));
  EXPECT_TRUE(is_refused(with_file("special_tokens_map.json", R"({"sep_token": "<sep>"})"), {"<sep>"}));
  EXPECT_TRUE(is_refused(with_file("tokenizer_config.json", "{}"), {"140 tokens", "only 48"}));
  EXPECT_TRUE(is_refused(kReference / "t5-small", {"t5-small is not a folder"}));

  const auto with_weight = [](const char* name, const Tensor& value) {
    return with_weights([&](StateDict& weights) { weights[name] = value; });
  };
  EXPECT_TRUE(is_refused(with_weight("encoder.embed_tokens.weight", ones({48, 8})), {"differs from shared"}));
  EXPECT_TRUE(is_refused(with_weight("shared.weight", full({48, 8}, kNan)), {"shared.weight", "NaN"}));
  EXPECT_TRUE(is_refused(with_weight("shared.weight", ones({48, 8}).to(U8)), {"quantized"}));
  EXPECT_TRUE(is_refused(with_weight("classifier.weight", ones({2, 8})), {"classifier.weight"}));
}

TEST(T5Batches, ArePaddedToTheLongestAndTruncatedBeforeTheEndToken) {
  const t5::Examples examples({{"abcd", "a"}, {"<pad>", "abc"}}, t5::Tokenizer(), {.source = 4, .target = 4});
  const Tensors batch = t5::collate({examples.get(0), examples.get(1)});
  EXPECT_TRUE(equals(batch[0], {100, 101, 102, 1, 0, 1, 0, 0}));
  EXPECT_TRUE(equals(batch[1], {1, 1, 1, 1, 1, 1, 0, 0}));
  EXPECT_TRUE(equals(batch[2], {100, 1, -100, -100, 100, 101, 102, 1}));
  EXPECT_EQ(examples.truncation_report(), "Truncated 1 of 2 sources to 4 tokens, and 0 of 2 targets to 4.\n");
}

TEST(T5Batches, AHugeTextIsCutBeforeItIsTokenised) {
  const t5::Tokenizer tokenizer(kReference / "relu");
  const t5::Ids phrase = tokenizer.encode("the house is small");
  constexpr int kPhrases = 20000;  // six stretches
  std::string text;
  t5::Ids whole;
  for (int i = 0; i < kPhrases; ++i) {
    text += "the house is small ";
    whole.insert(whole.end(), phrase.begin(), phrase.end() - 1);
  }
  whole.push_back(t5::kEnd);
  EXPECT_EQ(tokenizer.encode(text), whole);

  const t5::Ids start = tokenizer.encode(text, 512);
  EXPECT_GT(start.size(), 512U);
  EXPECT_LT(start.size(), whole.size() / 4);
  EXPECT_TRUE(std::equal(start.begin(), start.end() - 1, whole.begin()));
}

TEST(T5Batches, HoldOutATenthButNeverTheOnlyPair) {
  for (const auto& [total, held] : {std::pair{1, 0}, {2, 1}, {25, 3}, {3000, 256}}) {
    t5::Pairs pairs;
    for (int i = 0; i < total; ++i) pairs.push_back({std::to_string(i), "x"});
    auto [training, held_out] = t5::hold_out(pairs);
    EXPECT_EQ(std::ssize(held_out), held);
    EXPECT_EQ(t5::hold_out(pairs).held_out, held_out);
    training.insert(training.end(), held_out.begin(), held_out.end());
    std::ranges::sort(training, {}, [](const data::TextPair& pair) { return std::stoi(pair.source); });
    EXPECT_EQ(training, pairs);
  }
  EXPECT_TRUE(throws([] { t5::hold_out({{"a", "b"}}, 1); }, {"hold out 1 of 1"}));
}

/// A byte-level model whose every token is `byte`.
t5::TextModel repeating(char byte) {
  t5::Model model({.vocab_size = 384,
                   .d_model = 1,
                   .d_kv = 1,
                   .d_ff = 1,
                   .num_layers = 1,
                   .num_decoder_layers = 1,
                   .num_heads = 1,
                   .dropout_rate = 0});
  for (const auto& [name, weight] : model.state_dict()) weight.fill_(1);
  model.shared.weight.detach()[byte + 3].fill_(2);
  return {std::move(model)};
}

TEST(T5Lines, GetOneLineEachWhateverTheirEndingsAndTheOutput) {
  for (const int64_t batch_size : {1, 2, 9}) {
    for (const auto& [byte, line] : {std::pair{'x', "xx\n"}, {'\n', "  \n"}, {'\r', "  \n"}}) {
      std::istringstream in("\ufeff\r\nabc\r\n \t\n\nlonger");
      std::ostringstream out;
      const std::string report = t5::answer_lines(
          repeating(byte), in, out, {.max_source_tokens = 4, .max_new_tokens = 2, .batch_size = batch_size});
      EXPECT_EQ(out.str(), std::string("\n") + line + "\n\n" + line);
      EXPECT_TRUE(report.starts_with("Truncated 1 of 5 lines to 4 tokens.\nCut off 2 of 5 outputs"))
          << report;
    }
  }
}

TEST(T5Lines, MustBeUtf8) {
  std::istringstream in("a\nGr\xfc\xdf\n");
  std::ostringstream out;
  EXPECT_TRUE(throws([&] { t5::tokenize_lines({}, in, out); }, {"line 2", "not UTF-8", "iconv"}));
  EXPECT_EQ(out.str(), "100 1\n");
}

}  // namespace
}  // namespace lockstep::test
