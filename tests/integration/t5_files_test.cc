// Folders, tokenizers and lines of text, in samples/encoder_decoder.

#include <algorithm>
#include <fstream>

#include <nlohmann/json.hpp>

#include "encoder_decoder/tasks.h"
#include "hub/folders.h"
#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

const fs::path kReference = LOCKSTEP_TEST_DIR "/reference/t5";

fs::path copy_of(const std::string& variant) { return fresh_copy(kReference / variant); }

fs::path with_config(const std::string& variant, const std::string& changes) {
  fs::path folder = copy_of(variant);
  patch_json(folder / "config.json", changes);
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
    const hub::Tokenizer tokenizer =
        name == "bytes" ? hub::Tokenizer::byt5() : hub::Tokenizer(kReference / name);
    for (const nlohmann::json& one : cases.at(name)) {
      SCOPED_TRACE(name + one.dump());
      const auto ids = one.at("ids").get<t5::Ids>();
      if (one.contains("text")) {
        EXPECT_EQ(tokenizer.encode(one.at("text").get<std::string>()), ids);
      }
      EXPECT_EQ(tokenizer.decode(ids, {.skip_special_tokens = true}), one.at("decoded").get<std::string>());
      EXPECT_EQ(tokenizer.decode(ids), one.at("with_special").get<std::string>());
    }
  }
}

TEST(T5Tokenizer, TakesAddedTokensFromEachFile) {
  for (const auto& [name, content] : std::map<std::string, std::string>{
           {"added_tokens.json", R"({"<sep>": 43})"},
           {"special_tokens_map.json", R"({"sep_token": "<sep>"})"},
           {"tokenizer_config.json",
            R"({"extra_ids": 3, "added_tokens_decoder": {"43": {"content": "<sep>"}}})"}}) {
    const fs::path folder = copy_of("relu");
    write_file(folder / name, content);
    EXPECT_EQ(hub::Tokenizer(folder).encode("<sep><extra_id_0>"), (t5::Ids{43, 42, 1})) << name;
  }
}

TEST(T5Folder, Mt5AndOtherActivationsHaveTheLossOfTransformersAlsoAfterSaving) {
  const StateDict batch = load_safetensors(kReference / "gated.safetensors");
  const auto variants = nlohmann::json::parse(read_file(hub_reference("t5_losses.json")));
  ASSERT_EQ(variants.size(), 3U);
  for (const nlohmann::json& variant : variants) {
    const fs::path out = fs::path(shared_folder()) / "out";
    t5::save_folder(t5::load_folder(with_config("gated", variant[0].dump())), out);
    EXPECT_NEAR(
        t5::load_folder(out).model.loss(batch.at("source"), batch.at("mask"), batch.at("labels")).item(),
        variant[1].get<double>(), 2e-6)
        << variant;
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
              hub::Tokenizer(kReference / variant).encode("the cat"));
  }
}

TEST(T5Folder, OfANewModelSaysAllThatGeneratingNeeds) {
  t5::save_folder({t5::Model(t5::kSmallByteLevel)}, shared_folder());
  const auto config = nlohmann::json::parse(read_file(fs::path(shared_folder()) / "config.json"));
  EXPECT_EQ(config.at("eos_token_id"), 1);
  EXPECT_EQ(config.at("pad_token_id"), 0);
  EXPECT_EQ(config.at("decoder_start_token_id"), 0);
  EXPECT_EQ(config.at("is_encoder_decoder"), true);
}

TEST(T5Folder, MayHoldTheSharedTableUnderOtherNamesAndTheUnusedOne) {
  const StateDict expected = t5::load_folder(kReference / "relu").model.state_dict();
  for (const bool keeps_shared : {true, false}) {
    const t5::Model model =
        t5::load_folder(with_weights([&](StateDict& weights) {
          for (const char* name :
               {"lm_head.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"})
            weights[name] = weights.at("shared.weight").clone();
          weights["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"] = ones({8, 3});
          if (!keeps_shared) weights.erase("shared.weight");
        })).model;
    EXPECT_TRUE(identical(model.state_dict(), expected));
    EXPECT_TRUE(model.lm_head.weight.is_same(model.shared.weight));
  }
}

TEST(T5Folder, MayHoldSixteenBitWeights) {
  for (const DType dtype : {F16, BF16}) {
    const t5::Model model = t5::load_folder(with_weights([&](StateDict& weights) {
                              for (auto& [name, weight] : weights) weight = weight.to(dtype);
                            })).model;
    StateDict expected = t5::load_folder(kReference / "relu").model.state_dict();
    for (auto& [name, weight] : expected) weight = weight.to(dtype).to(F32);
    EXPECT_TRUE(identical(model.state_dict(), expected));
  }
}

TEST(T5Folder, TakesAnUntiedHeadToMeanUnscaledOutputsAsOlderFilesDo) {
  const fs::path folder =
      with_config("gated", R"({"tie_word_embeddings": false, "scale_decoder_outputs": null})");
  write_file(folder / "config.json", "\ufeff" + read_file(folder / "config.json") + "\r\n");
  EXPECT_FALSE(t5::load_folder(folder).model.config.scale_decoder_outputs);
}

TEST(T5Folder, RefusesAWrongConfigurationByName) {
  for (const auto& [changes, part] : std::vector<std::pair<std::string, std::string>>{
           {R"({"model_type": "bart"})", "not \"bart\""},
           {R"({"model_type": null})", "no model_type"},
           {R"({"architectures": ["T5EncoderModel"]})", "T5EncoderModel"},
           {R"({"feed_forward_proj": "gated-mish"})", "gated-mish"},
           {R"({"dense_act_fn": "mish"})", "dense_act_fn"},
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
    write_file(folder / name, bytes);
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
  EXPECT_TRUE(is_refused(with_file("added_tokens.json", R"({"</s>": 7})"),
                         {"added_tokens.json", "the id 7", "is 1"}));
  EXPECT_TRUE(is_refused(with_file("added_tokens.json", R"({"<sep>": 7})"), {"<sep>", "belongs to another"}));
  EXPECT_TRUE(
      is_refused(with_file("tokenizer.json", R"({"added_tokens": []})"), {"tokenizer.json", "model"}));
  EXPECT_TRUE(is_refused(with_file("tokenizer_config.json", "{}"), {"140 tokens", "only 48"}));
  EXPECT_TRUE(is_refused(kReference / "t5-small", {"t5-small is not a folder"}));

  const auto with_weight = [](const char* name, const Tensor& value) {
    return with_weights([&](StateDict& weights) { weights[name] = value; });
  };
  EXPECT_TRUE(is_refused(with_weight("encoder.embed_tokens.weight", ones({48, 8})),
                         {"encoder.embed_tokens.weight differs from shared"}));
  EXPECT_TRUE(is_refused(with_weight("shared.weight", full({48, 8}, kNan)), {"shared.weight", "NaN"}));
  EXPECT_TRUE(is_refused(with_weight("shared.weight", ones({48, 8}).to(U8)), {"quantized"}));
  EXPECT_TRUE(is_refused(with_weight("classifier.weight", ones({2, 8})), {"classifier.weight"}));
}

TEST(T5Batches, ArePaddedToTheLongestAndTruncatedBeforeTheEndToken) {
  const t5::Examples examples({{"abcd", "a"}, {"<pad>", "abc"}}, hub::Tokenizer::byt5(),
                              {.source = 4, .target = 4});
  const Tensors batch = t5::collate({examples.get(0), examples.get(1)});
  EXPECT_TRUE(equals(batch[0], {100, 101, 102, 1, 0, 1, 0, 0}));
  EXPECT_TRUE(equals(batch[1], {1, 1, 1, 1, 1, 1, 0, 0}));
  EXPECT_TRUE(equals(batch[2], {100, 1, -100, -100, 100, 101, 102, 1}));
  EXPECT_EQ(examples.truncation_report, "Truncated 1 of 2 sources to 4 tokens, and 0 of 2 targets to 4.\n");
}

TEST(T5Batches, AHugeTextIsCutBeforeItIsTokenised) {
  const hub::Tokenizer tokenizer(kReference / "relu");
  const t5::Ids phrase = tokenizer.encode("the house is small");
  constexpr int kPhrases = 20000;
  std::string text;
  t5::Ids whole;
  for (int i = 0; i < kPhrases; ++i) {
    text += "the house is small ";
    whole.insert(whole.end(), phrase.begin(), phrase.end() - 1);
  }
  whole.push_back(t5::kEnd);
  EXPECT_EQ(tokenizer.encode(text), whole);

  const t5::Ids start = tokenizer.encode(text, {.max_length = 512});
  EXPECT_EQ(start.size(), 512U);
  EXPECT_TRUE(std::equal(start.begin(), start.end() - 1, whole.begin()));
}

TEST(T5Batches, HoldOutATenthButNeverTheOnlyPair) {
  for (const auto& [total, held] : {std::pair{1, 0}, {2, 1}, {25, 3}, {3000, 256}}) {
    auto [training, held_out] = samples::hold_out(total);
    EXPECT_EQ(std::ssize(held_out), held);
    EXPECT_EQ(samples::hold_out(total).held_out, held_out);
    training.insert(training.end(), held_out.begin(), held_out.end());
    std::ranges::sort(training);
    EXPECT_EQ(training, arange(total).to_vector<int64_t>());
  }
  EXPECT_TRUE(throws([] { samples::hold_out(1, 1); }, {"hold out 1 of 1"}));
}

TEST(T5Lines, GetOneLineEachWhateverTheirEndingsAndTheOutput) {
  for (const int64_t batch_size : {1, 2, 9}) {
    for (const auto& [between, shown] : {std::pair{"x", "x"}, {"\n", " "}, {"\r", " "}, {"\u2028", " "}}) {
      std::istringstream in("\ufeff\r\nabc\r\n \t\n\nlonger\u00a0");
      std::ostringstream out;
      const auto answer = [middle = std::string(between)](const std::vector<t5::Ids>& batch) {
        std::vector<std::string> answers(batch.size());
        for (size_t i = 0; i < batch.size(); ++i) answers[i] = std::to_string(batch[i].size()) + middle + '.';
        return answers;
      };
      samples::LineReader lines(in, /*trims=*/true);
      samples::answer_lines(
          lines, out, batch_size, [](const std::string& line) { return t5::Ids(line.size()); }, answer);
      EXPECT_EQ(out.str(), std::string("\n3") + shown + ".\n\n\n6" + shown + ".\n");
      EXPECT_EQ(lines.count(), 5);
    }
  }
}

TEST(T5Lines, MustBeUtf8) {
  std::istringstream in("a\nGr\xfc\xdf\n");
  std::ostringstream out;
  EXPECT_TRUE(throws([&] { samples::tokenize_lines(samples::LineReader(in), out, hub::Tokenizer::byt5()); },
                     {"line 2", "not UTF-8", "iconv"}));
  EXPECT_EQ(out.str(), "100 1\n");
}

}  // namespace
}  // namespace lockstep::test
