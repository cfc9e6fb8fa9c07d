#include <fstream>

#include <gtest/gtest.h>
#include <unistd.h>

#include <lockstep/data/text_pairs.h>

#include "support/checks.h"

namespace lockstep::data {

void PrintTo(const TextPair& pair, std::ostream* out) { *out << pair.source << " | " << pair.target; }

}  // namespace lockstep::data

namespace lockstep::test {
namespace {

using namespace std::string_literals;
using Pairs = std::vector<data::TextPair>;

class TextPairs : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  Pairs read(const std::string& bytes, const data::TextPairOptions& options = {},
             const std::string& name = "pairs.txt") const {
    std::ofstream(folder_ / name, std::ios::binary) << bytes;
    return data::read_text_pairs(folder_ / name, options);
  }
  Verdict refused(const std::string& bytes, std::vector<std::string> parts) const {
    parts.insert(parts.end(), {"^read_text_pairs", "pairs.txt"});
    return throws([&] { read(bytes); }, parts);
  }
  void expect_clean(const std::vector<std::string>& files) const {
    for (const std::string& file : files) {
      SCOPED_TRACE(file);
      EXPECT_NO_THROW(EXPECT_EQ(read(file), clean_));
    }
  }

  std::filesystem::path folder_ = testing::TempDir() + "text_pairs_" + std::to_string(getpid());
  Pairs clean_ = {{"Yes, please", "Ja, bitte"}, {"Big", "Groß"}};
};

std::string utf16(std::u16string_view text, bool little) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(little ? unit : unit >> 8);
    bytes += static_cast<char>(little ? unit >> 8 : unit);
  }
  return bytes;
}

TEST_F(TextPairs, EverySeparatorAndLineEndGivesTheSamePairs) {
  expect_clean(
      {"Yes, please\tJa, bitte\nBig\tGroß\n", "Yes, please\tJa, bitte\r\nBig\tGroß",
       "Yes, please\tJa, bitte\rBig\tGroß\r", "\xEF\xBB\xBF\"Yes, please\",\"Ja, bitte\"\r\nBig,Groß\r\n",
       "Yes, please;Ja, bitte\nBig;Groß\n", "sep=|\nYes, please|Ja, bitte\nBig|Groß\n",
       "\"sep=;\"\nYes, please;Ja, bitte\nBig;Groß\n", "\"Yes, please\", \"Ja, bitte\" \n Big , Groß\n",
       "\n\nYes, please;Ja, bitte;;\n;;;\n  \nBig;Groß;;\n;;;\n",
       "```tsv\nYes, please\tJa, bitte\nBig\tGroß\n```\n"});
}

TEST_F(TextPairs, TheExtensionDoesNotDecideTheFormat) {
  EXPECT_EQ(read("Yes, please\tJa, bitte\nBig\tGroß\n", {}, "a.csv"), clean_);
  EXPECT_EQ(read("\"Yes, please\",\"Ja, bitte\"\nBig,Groß\n", {}, "a.tsv"), clean_);
  EXPECT_EQ(read("Yes, please;Ja, bitte\nBig;Groß\n", {}, "a.jsonl"), clean_);
  EXPECT_EQ(read(R"({"source": "a", "target": "b"})", {}, "a.csv"), (Pairs{{"a", "b"}}));
  EXPECT_EQ(read("a, b\tc\nd\te, f\n", {}, "a.csv"), (Pairs{{"a, b", "c"}, {"d", "e, f"}}));
}

TEST_F(TextPairs, HeadersPickTheColumnsAndTitlesAreSkipped) {
  const std::string rows = "Yes, please\tJa, bitte\nBig\tGroß\n";
  for (const char* top :
       {"source\ttarget\n", "Source text \tTARGET_TEXT\n", "en\tde\n", "English\tGerman\n", "input\toutput\n",
        "text\tsummary\n", "Column1\tColumn2\n", "en-US\tde-DE\n", "My pairs\nsource\ttarget\n",
        "My pairs, 2nd try\t\n\t\nen\tde\n", "My pairs\n\n", "# My pairs\n",
        "Exported:\ttoday\nRows:\t2\n\nsource\ttarget\n", "English\tGerman\nsource\ttarget\n"}) {
    expect_clean({top + rows});
  }
  expect_clean(
      {"target;source\nJa, bitte;Yes, please\nGroß;Big\n",
       ",id,tgt,note,src\n0,7,\"Ja, bitte\",,\"Yes, please\"\n1,8,Groß,x,Big\n",
       "source_lang;source_text;target_lang;target_text\nen;Yes, please;de;Ja, bitte\nen;Big;de;Groß\n",
       "en\tde\nYes, please\tJa, bitte\n\xEF\xBB\xBF"
       "en\tde\nBig\tGroß\n"});
}

TEST_F(TextPairs, AFirstPairIsNotTakenForAHeader) {
  EXPECT_EQ(read("Hello\tHallo\nquestion\tanswer\n"), (Pairs{{"Hello", "Hallo"}, {"question", "answer"}}));
  EXPECT_EQ(read("Hi\tHallo\n").size(), 1);
  EXPECT_EQ(read("Yes\tJa\n").size(), 1);
  EXPECT_EQ(read("source\ttarget\nEnglish\tEnglisch\n").size(), 1);
  for (const char* row : {"source\tQuelle\n", "English\tEnglisch\n", "it\tes\n", "my_in\tmy_out\n", "0\t1\n"})
    EXPECT_TRUE(refused(row + "a\tb\n"s, {"line 1", "could be a header or a pair"})) << row;
  EXPECT_TRUE(refused("a\tb\nsource\ttarget\nc\td\n", {"line 1", "header on line 2"}));
  EXPECT_TRUE(refused("Pairs, new\n\nen,de\na,b\n", {"line 3", "could be a header"}));
  EXPECT_TRUE(refused("Note:\tHinweis:\nen\tde\na\tb\n", {"line 2", "could be a header"}));
}

TEST_F(TextPairs, OptionsNameTheColumns) {
  EXPECT_EQ(read("x,y,z\n1,2,3\n", {.source = "Z", .target = "x"}), (Pairs{{"3", "1"}}));
  EXPECT_EQ(read(R"({"translation": {"de": "Groß", "en": "Big"}})", {"en", "de"}), (Pairs{{"Big", "Groß"}}));
  EXPECT_TRUE(throws([&] { read("x,y\n1,2\n", {"x", "w"}); }, {"line 1", "'x' and 'w'"}));
  EXPECT_TRUE(throws([&] { read("x,y\n1,2\n", {.source = "x"}); }, {"two different names"}));
}

TEST_F(TextPairs, QuotedCellsHoldSeparatorsQuotesAndLineBreaks) {
  const Pairs expected = {{"Say \"no\"", "one\ntwo"}, {"a\tb", "c,d"}};
  EXPECT_EQ(read("\"Say \"\"no\"\"\",\"one\r\ntwo\"\r\n\"a\tb\",\"c,d\"\r\n"), expected);
  EXPECT_EQ(read("\"Say \"\"no\"\"\"\t\"one\ntwo\"\n\"a\tb\"\tc,d\n"), expected);
  EXPECT_EQ(read("\"Say \"\"no\"\"\"\tx\ny\tz\n"), (Pairs{{"Say \"no\"", "x"}, {"y", "z"}}));
  EXPECT_EQ(read("\"a\tb\",c\n"), (Pairs{{"a\tb", "c"}}));
  expect_clean(
      {"\"Yes, please\"\t\"Ja, bitte\"\n\"Big\"\t\"Groß\"\n", "\"Yes, please\"\t\"Ja, bitte\"\nBig\tGroß\n"});
}

TEST_F(TextPairs, QuotesInPlainTsvBelongToTheSentence) {
  for (const Pairs& pairs : {Pairs{{"\"Go,\" he said.", "\"Geh\", sagte er."}, {"a", "b"}},
                             Pairs{{"\"Stop\"", "\"Halt\""}, {"a", "b"}},
                             Pairs{{"\"It began", "Es begann"}, {"a", "b"}, {"and ended.\"", "und endete."}},
                             Pairs{{"a", "\"b"}, {"c\"", "d"}}, Pairs{{"\"a", "b\""}},
                             Pairs{{"a 5\" disk", "\"x, y\""}}, Pairs{{"{\"a\": 1}", "one"}}}) {
    std::string file;
    for (const auto& [source, target] : pairs) file.append(source).append("\t").append(target).append("\n");
    EXPECT_EQ(read(file), pairs);
  }
}

TEST_F(TextPairs, Utf16IsReadInAnyScriptWithOrWithoutAMark) {
  const Pairs expected = {{"一上", "हिन्दी"}, {"😀", "Привет"}};
  for (const bool little : {true, false}) {
    EXPECT_EQ(read(utf16(u"\uFEFF一上\tहिन्दी\r\n😀\tПривет\r\n", little)), expected);
    EXPECT_EQ(read(utf16(u"一上\tहिन्दी\n😀\tПривет", little)), expected);
  }
  EXPECT_EQ(read("\xFF\xFE\0\0a\0\0\0\t\0\0\0b\0\0\0"s), (Pairs{{"a", "b"}}));
  EXPECT_TRUE(refused(utf16(u"\uFEFFa\tb\r\nc\td", true) + "x", {"line 2", "UTF-16LE", "cut short"}));
}

TEST_F(TextPairs, ACodePageIsReadOnlyWhereItCannotBeMistaken) {
  EXPECT_EQ(read("size;\x84Gr\xF6\xDF"
                 "e\x93\n"),
            (Pairs{{"size", "„Größe“"}}));
  // Russian, Czech, DOS, Mac OS, and UTF-8 with a stray byte.
  for (const char* word : {"\xE4\xEE\xED",
                           "\xE8"
                           "aj",
                           "B\x84r", "B\x8Ar",
                           "Gr\xC3\xB6\xDF"
                           "e"})
    EXPECT_TRUE(refused("a;b\r\nc;"s + word, {"line 2", "not UTF-8", "iconv"}));
}

TEST_F(TextPairs, ABadRowIsReportedWithItsLine) {
  EXPECT_TRUE(refused("a\tb\n\nlonely\nc\td\n", {"line 3", "tab", "'lonely'"}));
  EXPECT_TRUE(refused("lonely\na\tb\n", {"line 1", "'lonely'"}));
  EXPECT_TRUE(refused("\"a\nb\",c\nd,e,f\n", {"line 3", "found 3", "comma"}));
  EXPECT_TRUE(refused("source,target,\na, b,c,\n", {"line 2", "header on line 1"}));
  EXPECT_TRUE(refused("source,target,note\na, b,c,\n", {"line 2", "4 columns"}));
  EXPECT_TRUE(refused("id,source,target,note\na,b,c\n", {"line 2", "3 columns"}));
  EXPECT_TRUE(refused("source,target\na,b\n,c\n", {"line 3", "'source' is empty"}));
  EXPECT_TRUE(refused("source,target\n\"a,b\nc,\"d\"\n", {"line 2", "quote"}));
  EXPECT_TRUE(refused("source,target\na,b\ntarget,source\nb,a\n", {"line 3", "swapped"}));
  EXPECT_TRUE(refused("a, b;c\nd;e, f\n", {"line 1", "comma or the semicolon"}));
  EXPECT_TRUE(refused("a\tb\nc\0\td\n"s, {"line 2", "NUL"}));
}

TEST_F(TextPairs, JsonRecordsAreReadInEveryLayout) {
  expect_clean({R"({"source": "Yes, please", "target": "Ja, bitte"})"
                "\r\n\r\n"
                R"({"target": "Gro\u00df", "id": [1], "source": " Big"})",
                R"({"translation": {"en": "Yes, please", "de": "Ja, bitte"}})"
                "\n"
                R"({"translation": {"de": "Groß", "en": "Big"}})",
                "[\n {\n  \"input\": \"Yes, please\",\n  \"output\": \"Ja, bitte\"\n },\n {\"input\": "
                "\"Big\", \"output\": \"Groß\"}\n]\n",
                "[\"Yes, please\", \"Ja, bitte\"]\n[\"Big\", \"Groß\"]\n"});
  EXPECT_EQ(read(R"({"source": "}\"\\", "target": 4})"), (Pairs{{"}\"\\", "4"}}));
}

TEST_F(TextPairs, ABadRecordIsReportedWithItsLine) {
  const std::string good = "{\"source\": \"a\", \"target\": \"b\"}\n";
  EXPECT_TRUE(refused(good + R"({"source": "a"})", {"line 2", "'target'"}));
  EXPECT_TRUE(refused(good + R"({"source": "a", "target": null})", {"line 2", "'target'", "null"}));
  EXPECT_TRUE(refused(good + R"({"source": " ", "target": "b"})", {"line 2", "'source' is empty"}));
  EXPECT_TRUE(refused(good + R"({"source": "a", "tar)", {"line 2", "closing quote"}));
  EXPECT_TRUE(refused(good + "{'source': 'a'}", {"line 2", "not valid JSON"}));
  EXPECT_TRUE(refused("[" + good, {"line 2", "not closed"}));
  EXPECT_TRUE(refused("My pairs\n\n" + good, {"line 1", "'My pairs'"}));
  EXPECT_TRUE(refused(R"({"translation": {"de": "a", "en": "b"}})", {"line 1", "which is the source"}));
  EXPECT_TRUE(refused(R"({"instruction": "a", "input": "b", "output": "c"})", {"line 1", "'instruction'"}));
}

TEST_F(TextPairs, FilesWithoutPairsAndBeyondTheLimitsAreRefused) {
  EXPECT_TRUE(refused(" \n", {"empty"}));
  EXPECT_TRUE(refused("source,target\n", {"no pairs"}));
  EXPECT_TRUE(refused("PK\x03\x04xl", {"workbook"}));
  EXPECT_TRUE(refused("{\"a\": " + std::string(100000, '['), {"32 levels"}));
  EXPECT_TRUE(refused("a,b" + std::string(20000, ',') + "c", {"16384 columns"}));
  EXPECT_TRUE(refused("a\tb" + std::string(20000, '\t') + "c", {"16384 columns"}));
  EXPECT_TRUE(refused(R"({"source": "a", "target": "b", "source": "c"})", {"line 1", "source", "twice"}));
  EXPECT_EQ(read(R"({"source": "a", "target": "b", "id": 1, "id": 2})"), Pairs({{"a", "b"}}));
  EXPECT_TRUE(throws([&] { data::read_text_pairs(folder_ / "absent"); }, {"absent", "No such file"}));
  EXPECT_TRUE(throws([&] { data::read_text_pairs(folder_); }, {"directory"}));
  std::filesystem::resize_file(folder_ / "pairs.txt", (2ULL << 30) + 1);
  EXPECT_TRUE(throws([&] { data::read_text_pairs(folder_ / "pairs.txt"); }, {"2048 MiB"}));
}

}  // namespace
}  // namespace lockstep::test
