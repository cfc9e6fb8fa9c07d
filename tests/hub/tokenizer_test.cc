#include <future>

#include "hub/folders.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Ids = std::vector<int64_t>;

/// The first has the texts and the models, and each other one a pipeline with its results.
std::vector<json> tokenizer_references() {
  std::vector<json> lines;
  std::ifstream file(hub_reference("tokenizers.jsonl"));
  for (std::string line; std::getline(file, line);) lines.push_back(json::parse(line));
  return lines;
}

fs::path tokenizer_folder(const std::string& name, const std::string& changes = "{}") {
  const std::vector<json> lines = tokenizer_references();
  const json& variant =
      *std::ranges::find_if(lines, [&](const json& line) { return line.value("name", "") == name; });
  json description = variant["file"];
  description["model"] = lines[0]["models"][variant["model"].get<std::string>()];
  description["model"].update(variant["file"]["model"]);
  description.merge_patch(json::parse(changes));
  fs::path folder = shared_folder();
  write_file(folder / "tokenizer.json", description.dump());
  write_file(folder / "tokenizer_config.json", json{{"tokenizer_class", variant["class"]}}.dump());
  return folder;
}

TEST(Tokenizer, EachPipelineEncodesAndDecodesAsTransformersDoes) {
  const std::vector<json> lines = tokenizer_references();
  ASSERT_EQ(lines.size(), 16U);
  for (size_t v = 1; v < lines.size(); ++v) {
    const hub::Tokenizer tokenizer(tokenizer_folder(lines[v]["name"]));
    for (size_t i = 0; i < lines[0]["texts"].size(); ++i) {
      SCOPED_TRACE(lines[v]["name"].dump() + lines[0]["texts"][i].dump());
      const Ids ids = lines[v]["ids"][i];
      EXPECT_EQ(tokenizer.encode(lines[0]["texts"][i].get<std::string>()), ids);
      EXPECT_EQ(tokenizer.decode(ids), lines[v]["decoded"][i][0].get<std::string>());
      EXPECT_EQ(tokenizer.decode({ids.rbegin(), ids.rend()}, {.skip_special_tokens = true}),
                lines[v]["decoded"][i][1].get<std::string>());
    }
  }
}

TEST(Tokenizer, ByDefaultEachByteIsItsOwnIdAlsoAfterSaving) {
  hub::Tokenizer().save_pretrained(fs::path(shared_folder()) / "new");
  const hub::Tokenizer tokenizer(fs::path(shared_folder()) / "new");
  EXPECT_EQ(tokenizer.encode("a é<|endoftext|>"), (Ids{'a', ' ', 0xC3, 0xA9, 256}));
  EXPECT_EQ(tokenizer.size(), 257);
  EXPECT_EQ(tokenizer.decode({-1, 'a', 0xE2, 0x82, 'b', 0xFF, 0xFF, 999}), "a\ufffdb\ufffd\ufffd");
}

TEST(Tokenizer, ReadsGpt2sTwoOlderFilesAndIsNotSavedAmongAnothers) {
  const fs::path folder = shared_folder();
  write_file(folder / "vocab.json", R"({"a": 0, "b": 1, "\u0120": 2, "ab": 3, "\u0120ab": 4})");
  write_file(folder / "merges.txt", "#version: 0.2\r\na b\r\n\u0120 ab\r\n");
  EXPECT_EQ(hub::Tokenizer(folder).encode("ba ab<|endoftext|>"), (Ids{1, 0, 4, 5}));
  EXPECT_TRUE(throws([&] { hub::Tokenizer().save_pretrained(folder); }, {"another tokenizer's vocab.json"}));

  write_file(folder / "tokenizer.json",
             R"({"added_tokens": [{"id": 0, "content": "<s>"}], "model": {"vocab": {}, "merges": []}})");
  EXPECT_TRUE(throws([&] { hub::Tokenizer(folder).size(); }, {"only special tokens"}));
}

TEST(Tokenizer, ATokenWithARoleIsSpecial) {
  const fs::path folder = tokenizer_folder("digits");
  patch_json(folder / "tokenizer_config.json", R"({"pad_token": "<sep>", "image_token": "[NEW]"})");
  const hub::Tokenizer tokenizer(folder);
  EXPECT_EQ(tokenizer.encode("[NEW]"), Ids{tokenizer.size() - 1});
  EXPECT_EQ(tokenizer.decode(tokenizer.encode("the<sep>[NEW]"), {.skip_special_tokens = true}), "the");
}

TEST(Tokenizer, MaxLengthKeepsTheSpecialTokens) {
  const hub::Tokenizer tokenizer = hub::Tokenizer::byt5();
  EXPECT_EQ(tokenizer.encode("abc", {.max_length = 3}), (Ids{100, 101, 1}));
  EXPECT_EQ(tokenizer.encode("abc", {.max_length = 4}), (Ids{100, 101, 102, 1}));
  EXPECT_EQ(tokenizer.encode("abc", {.add_special_tokens = false, .max_length = 2}), (Ids{100, 101}));
  EXPECT_TRUE(throws([&] { tokenizer.encode("a", {.max_length = 0}); }, {"max_length"}));
  EXPECT_TRUE(throws([&] { tokenizer.encode("Gr\xfc\xdf"); }, {"not UTF-8", "byte 3"}));
}

// In quadratic time, each of these would take hours.
TEST(Tokenizer, HugeWordsComeBackWhole) {
  const auto times = [](const std::string& part) {
    std::string text;
    for (int i = 0; i < 40000; ++i) text += part;
    return text;
  };
  const hub::Tokenizer bytes(tokenizer_folder("llama 3"));
  for (const std::string& text : {times("the"), times(" "), times("2"), times("-")})
    EXPECT_TRUE(bytes.decode(bytes.encode(text, {.add_special_tokens = false})) == text) << text.substr(0, 9);
  EXPECT_TRUE(bytes.decode(bytes.encode("x" + times("\u0301\u0323"))) ==
              "<s>x" + times("\u0323") + times("\u0301"));
  const hub::Tokenizer unigram(tokenizer_folder("unigram"));
  EXPECT_TRUE(unigram.decode(unigram.encode(times("the"))) == times("the"));
  EXPECT_EQ(unigram.encode(times("日")).size(), 2U);
}

TEST(Tokenizer, ServesSeveralThreadsAtOnce) {
  const hub::Tokenizer tokenizer(tokenizer_folder("llama 3"));
  const std::string text = tokenizer_references()[0]["texts"][1];
  const Ids expected = tokenizer.encode(text);
  const auto repeats = [&] {
    return std::ranges::all_of(Ids(200), [&](int64_t) { return tokenizer.encode(text) == expected; });
  };
  auto other = std::async(std::launch::async, repeats);
  EXPECT_TRUE(repeats());
  EXPECT_TRUE(other.get());
}

TEST(Tokenizer, RefusesWhatItLacksByName) {
  for (const auto& [changes, part] : std::vector<std::pair<std::string, std::string>>{
           {R"({"normalizer": {"type": "BertNormalizer"}})", "normalizer \"BertNormalizer\""},
           {R"({"pre_tokenizer": {"pretokenizers": [{"type": "UnicodeScripts"}]}})", "\"UnicodeScripts\""},
           {R"({"post_processor": {"type": "BertProcessing"}})", "\"BertProcessing\""},
           {R"({"decoder": {"type": "CTC"}})", "decoder \"CTC\""},
           {R"({"model": {"type": "WordPiece"}})", "model \"WordPiece\""},
           {R"({"model": {"dropout": 0.1}})", "dropout"},
           {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
           {R"({"model": {"merges": [["a", "nothing"]]}})", "\"nothing\""},
           {R"({"model": {"vocab": {"a": 99999999999}}})", "99999999999"},
           {R"({"model": {"vocab": 3}})", "wrong type"},
           {R"({"normalizer": {"type": "Replace", "pattern": {"Regex": "("}, "content": ""}})",
            "parenthesis"},
           {R"({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAA"}})", "damaged"},
           {R"({"added_tokens": [{"id": 5, "content": "<new>"}]})", "belongs to another"}}) {
    // Also under a class that would replace the stage.
    for (const char* name : {"digits", "digits under GPT-2's class"})
      EXPECT_TRUE(
          throws([&] { hub::Tokenizer(tokenizer_folder(name, changes)).size(); }, {"tokenizer.json", part}))
          << changes;
  }
  fs::remove(fs::path(shared_folder()) / "tokenizer.json");
  EXPECT_TRUE(
      throws([] { hub::Tokenizer(shared_folder()).size(); }, {"neither tokenizer.json nor spiece.model"}));
}

TEST(Tokenizer, AnExpressionThatBacktracksWithoutEndIsAnError) {
  const hub::Tokenizer tokenizer(tokenizer_folder(
      "digits", R"({"normalizer": {"type": "Replace", "pattern": {"Regex": "(a+)+\\d"}, "content": ""}})"));
  EXPECT_TRUE(throws([&] { tokenizer.encode(std::string(60, 'a')); }, {"regular expression", "limit"}));
}

using Texts = std::vector<std::string>;

Texts texts_in(const std::string& name, const std::string& content, const std::string& key = "text") {
  write_file(fs::path(shared_folder()) / name, content);
  return hub::read_texts(fs::path(shared_folder()) / name, key);
}

TEST(ReadTexts, AFileAsEditorsSaveItGivesTheCleanOnesTexts) {
  EXPECT_EQ(texts_in("a.txt", "\ufeff{a}\r\n\r\nb\rc "), Texts{"{a}\n\nb\nc "});
  EXPECT_EQ(texts_in("a.JSONL", "\ufeff{\"text\": \" a\\r\\n\", \"n\": 1}\r\n \r\n{\"text\": \"\\u00e9\"}"),
            (Texts{" a\r\n", "é"}));
  EXPECT_EQ(texts_in("a.json", "{\"body\": \"b\"}\n", "body"), Texts{"b"});
}

TEST(ReadTexts, NamesTheLineAndTheCause) {
  EXPECT_TRUE(throws([] { texts_in("a.txt", "a\nGr\xfc\xdf"); }, {"a.txt, line 2", "not UTF-8"}));
  EXPECT_TRUE(throws([] { texts_in("a.txt", std::string("a\0b\0", 4)); }, {"UTF-16"}));
  EXPECT_TRUE(throws([] { texts_in("a.jsonl", "\n{\"body\": \"b\"}"); }, {"line 2", "\"text\"", "body"}));
  EXPECT_TRUE(
      throws([] { texts_in("a.jsonl", "{\"text\": \"a\"}\n{\"text\": "); }, {"line 2", "not valid JSON"}));
  EXPECT_TRUE(throws([] { texts_in("a.json", "[{\"text\": \"a\"}]"); }, {"a JSON object on each line"}));
  EXPECT_TRUE(throws([] { hub::read_texts("absent.txt"); }, {"absent.txt", "No such file"}));
}

}  // namespace
}  // namespace lockstep::test
