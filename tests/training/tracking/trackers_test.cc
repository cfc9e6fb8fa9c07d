#include <nlohmann/json.hpp>

#include "data/file_test.h"
#include "training/tracking/event_reader.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using training::JsonLinesTracker;
using training::TensorBoardTracker;
using Steps = std::vector<int64_t>;

constexpr const char* kOddName = "../a \"b\"\\\n\x01\xc3\xa9\xff";
constexpr const char* kOddNameRead = "../a \"b\"\\\n\x01\xc3\xa9\\xff";

Tensor picture() { return arange(6).view({2, 3}) / 5; }

training::Config settings() {
  return {{"lr", 0.001},   {"layers", 6},   {"tied", true},
          {"limit", kInf}, {kOddName, "x"}, {"seed", int64_t{INT64_MAX}}};
}

/// The one log of this kind that is directly in `folder`.
template <class T>
fs::path log_in(const fs::path& folder) {
  std::vector<fs::path> logs;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (path.extension() == (std::is_same_v<T, JsonLinesTracker> ? ".jsonl" : ".lockstep"))
      logs.push_back(path);
  }
  EXPECT_EQ(logs.size(), 1) << folder;
  return logs.at(0);
}

std::vector<json> lines_in(const fs::path& folder) {
  std::vector<json> lines;
  std::ifstream file(log_in<JsonLinesTracker>(folder));
  for (std::string line; std::getline(file, line);) lines.push_back(json::parse(line));
  return lines;
}

/// All but the first, which only gives the version.
std::vector<Field> events_in(const fs::path& folder) {
  const std::vector<Field> events = read_events(read_file(log_in<TensorBoardTracker>(folder)));
  EXPECT_EQ(events.at(0)[3].bytes, "brain.Event:2");
  return {events.begin() + 1, events.end()};
}

template <class T>
class Trackers : public FileTest {
 protected:
  static void log(T& tracker, const Steps& steps) {
    for (const int64_t step : steps) tracker.log(step, {{"loss", 0.5}});
  }

  /// A run that saves after the first steps, and goes on with the others.
  StateDict run(const Steps& saved, const Steps& unsaved = {}) {
    T tracker(folder);
    log(tracker, saved);
    StateDict state = tracker.state_dict();
    log(tracker, unsaved);
    return state;
  }

  /// Returns what was said on stderr.
  std::string resume(const StateDict& state, const Steps& steps) {
    T tracker(folder);
    testing::internal::CaptureStderr();
    EXPECT_NO_THROW(tracker.load_state_dict(state));
    std::string said = testing::internal::GetCapturedStderr();
    log(tracker, steps);
    return said;
  }

  Steps steps(const char* below = ".") const {
    Steps result;
    if constexpr (std::is_same_v<T, JsonLinesTracker>) {
      for (const json& line : lines_in(folder / below)) result.push_back(line.at("step"));
    } else {
      for (const Field& event : events_in(folder / below)) result.push_back(event[2].as<int64_t>());
    }
    return result;
  }
};

using Kinds = testing::Types<JsonLinesTracker, TensorBoardTracker>;
TYPED_TEST_SUITE(Trackers, Kinds, );

TYPED_TEST(Trackers, TouchNothingBeforeTheFirstRecord) {
  TypeParam tracker(this->folder / "a/b");
  tracker.flush();
  tracker.load_state_dict(tracker.state_dict());
  tracker.log(0, {});
  EXPECT_EQ(this->file_count(), 0);
  this->log(tracker, {-1, INT64_MAX});
  EXPECT_EQ(this->steps("a/b"), (Steps{-1, INT64_MAX}));
}

TYPED_TEST(Trackers, AResumedRunRepeatsNoStepWhereverTheKillCame) {
  const StateDict state = this->run({1, 2}, {3, 4});
  const std::string whole = read_file(log_in<TypeParam>(this->folder));
  for (auto size = state.at("bytes").item<size_t>(); size <= whole.size(); ++size) {
    write_file(log_in<TypeParam>(this->folder), whole.substr(0, size));
    EXPECT_EQ(this->resume(state, {3}), "");
    EXPECT_EQ(this->steps(), (Steps{1, 2, 3})) << size;
  }
  EXPECT_EQ(this->file_count(), 1);
}

TYPED_TEST(Trackers, GoBackWhileOpenAndResumeFromAResumedRun) {
  StateDict state = this->run({1});
  {
    TypeParam tracker(this->folder);
    tracker.load_state_dict(state);
    this->log(tracker, {2, 3});
    tracker.load_state_dict(state);
    this->log(tracker, {2});
    state = tracker.state_dict();
  }
  EXPECT_EQ(this->resume(state, {3}), "");
  EXPECT_EQ(this->steps(), (Steps{1, 2, 3}));
}

TYPED_TEST(Trackers, AFreshRunMovesTheOldLogAside) {
  this->run({1});
  this->run({2});
  EXPECT_EQ(this->resume(this->run({}), {3}), "");
  EXPECT_EQ(this->steps("previous-1"), Steps{1});
  EXPECT_EQ(this->steps("previous-2"), Steps{2});
  EXPECT_EQ(this->steps(), Steps{3});
}

TYPED_TEST(Trackers, AResumeFindsItsOwnLogAndSparesAnotherRuns) {
  const StateDict state = this->run({1}, {2});
  this->run({7, 8, 9});
  EXPECT_EQ(this->resume(state, {2}), "");
  EXPECT_EQ(this->steps(), (Steps{1, 2}));
  EXPECT_EQ(this->steps("previous-2"), (Steps{7, 8, 9}));
}

TYPED_TEST(Trackers, AMissingOrShorterLogIsReportedAndTrainingGoesOn) {
  const StateDict state = this->run({1, 2});
  const fs::path log = log_in<TypeParam>(this->folder);
  const std::string shorter = read_file(log).substr(0, file_size(log) - 1);
  write_file(log, shorter);
  EXPECT_NE(this->resume(state, {3}).find("shorter"), std::string::npos);
  EXPECT_EQ(this->steps(), Steps{3});
  EXPECT_EQ(read_file(log_in<TypeParam>(this->folder / "previous-1")), shorter);
  remove_all(this->folder);
  EXPECT_NE(this->resume(state, {4}).find(this->folder.string()), std::string::npos);
  EXPECT_EQ(this->steps(), Steps{4});
}

TYPED_TEST(Trackers, AFullDiskIsReportedAndLeavesNoHalfRecord) {
  TypeParam tracker(this->folder);
  {
    const FullDisk full(5);
    EXPECT_TRUE(throws([&] { this->log(tracker, {0}); }, {"cannot write", this->folder.string()}));
  }
  this->log(tracker, {1});
  {
    const FullDisk full(file_size(log_in<TypeParam>(this->folder)) + 5);
    EXPECT_TRUE(throws([&] { this->log(tracker, {2}); }, {"cannot write", "File too large"}));
    EXPECT_TRUE(throws([&] { tracker.log_image(2, "x", picture()); }, {"cannot write"}));
  }
  EXPECT_EQ(this->steps(), Steps{1});
  this->log(tracker, {3});
  EXPECT_EQ(this->steps(), (Steps{1, 3}));
}

TYPED_TEST(Trackers, ASecondWriterIsRefused) {
  TypeParam first(this->folder);
  this->log(first, {1});
  const StateDict state = first.state_dict();
  this->log(first, {2});
  TypeParam second(this->folder);
  EXPECT_TRUE(throws([&] { this->log(second, {9}); }, {"another tracker"}));
  EXPECT_TRUE(throws([&] { second.load_state_dict(state); }, {"another tracker"}));
  EXPECT_EQ(this->steps(), (Steps{1, 2}));
}

TYPED_TEST(Trackers, RefuseBadFoldersImagesAndStates) {
  write_file(this->folder / "file", "");
  EXPECT_TRUE(throws([&] { TypeParam(this->folder / "file/x").log_text(0, "a", ""); }, {"file/x"}));
  EXPECT_TRUE(throws([] { TypeParam(""); }, {"empty"}));
  TypeParam tracker(this->folder);
  this->log(tracker, {1});
  EXPECT_TRUE(throws([&] { tracker.log_image(1, "x", zeros({2, 2, 2})); }, {"log_image", "2 channels"}));
  EXPECT_TRUE(throws([&] { tracker.load_state_dict({}); }, {"missing"}));
  EXPECT_TRUE(
      throws([&] { tracker.load_state_dict({{"bytes", tensor(-1)}, {"crc32", tensor(0)}}); }, {"-1"}));
  this->log(tracker, {2});
  EXPECT_EQ(this->steps(), (Steps{1, 2}));
}

using JsonLines = FileTest;

TEST_F(JsonLines, WritesEveryKindOfRecordAsValidJson) {
  JsonLinesTracker tracker(folder);
  tracker.log(3,
              {{"step", 0.1}, {"big", 1e300}, {"nan", kNan}, {"up", kInf}, {"down", -kInf}, {kOddName, 1}});
  tracker.log_text(4, "note", kOddName + std::string(1, '\0'));
  tracker.log_config(settings());
  const std::vector<json> lines = lines_in(folder);
  ASSERT_EQ(lines.size(), 3);
  const json numbers{{"step", 0.1},      {"big", 1e300},        {"nan", "NaN"},
                     {"up", "Infinity"}, {"down", "-Infinity"}, {kOddNameRead, 1}};
  EXPECT_EQ(lines[0], (json{{"step", 3}, {"values", numbers}}));
  EXPECT_TRUE(lines[0]["values"][kOddNameRead].is_number_float());
  EXPECT_EQ(lines[1]["text"]["note"], kOddNameRead + std::string(1, '\0'));
  EXPECT_EQ(lines[2]["config"], (json{{"lr", 0.001},
                                      {"layers", 6},
                                      {"tied", true},
                                      {"limit", "Infinity"},
                                      {kOddNameRead, "x"},
                                      {"seed", INT64_MAX}}));
}

TEST_F(JsonLines, SpellsOutBytesThatAreNotUtf8) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"\xe2\x82\xac\xf4\x8f\xbf\xbf", "\xe2\x82\xac\xf4\x8f\xbf\xbf"},
      {"\x80", R"(\x80)"},
      {"\xe2\x82", R"(\xe2\x82)"},
      {"\xc3(", R"(\xc3()"},
      {"\xc0\xaf", R"(\xc0\xaf)"},
      {"\xe0\x9f\xbf", R"(\xe0\x9f\xbf)"},
      {"\xed\xa0\x80", R"(\xed\xa0\x80)"},
      {"\xf4\x90\x80\x80", R"(\xf4\x90\x80\x80)"}};
  JsonLinesTracker tracker(folder);
  for (const auto& [given, read] : cases) {
    tracker.log_text(0, "t", given);
    EXPECT_EQ(lines_in(folder).back()["text"]["t"], read);
  }
}

TEST_F(JsonLines, ImagesStayInTheFolderWhateverTheirNames) {
  data::save_image(picture(), folder / "expected.png");
  const std::vector<std::string> names{"../../x", (folder / "x").string(), "", "a/b",
                                       "a_b",     std::string(999, 'n')};
  JsonLinesTracker tracker(folder / "run");
  for (const std::string& name : names) {
    tracker.log_image(0, name, picture());
    const fs::path file = lines_in(folder / "run").back()["image"].at(name).get<std::string>();
    EXPECT_EQ(file.parent_path(), "metrics-images");
    EXPECT_EQ(read_file(folder / "run" / file), read_file(folder / "expected.png"));
  }
  EXPECT_EQ(std::distance(fs::recursive_directory_iterator(folder), {}), 4 + std::ssize(names));
}

TEST_F(JsonLines, ImagesFollowTheirLog) {
  StateDict state;
  const auto images = [](const fs::path& run) {
    for (const json& line : lines_in(run)) EXPECT_TRUE(exists(run / line["image"]["x"].get<std::string>()));
    return std::distance(fs::directory_iterator(run / "metrics-images"), {});
  };
  {
    JsonLinesTracker tracker(folder);
    tracker.log_image(1, "x", picture());
    state = tracker.state_dict();
    tracker.log_image(2, "x", picture());
  }
  JsonLinesTracker(folder).log_image(7, "x", picture());
  EXPECT_EQ(images(folder / "previous-1"), 2);
  JsonLinesTracker(folder).load_state_dict(state);
  EXPECT_EQ(images(folder), 1);
  EXPECT_EQ(lines_in(folder).at(0)["step"], 1);
  EXPECT_EQ(images(folder / "previous-2"), 1);
}

using TensorBoard = FileTest;

// `check_tensorboard.py` names a folder, and reads this log with TensorBoard itself.
TEST_F(TensorBoard, WritesEveryKindOfRecord) {
  ASSERT_EQ(crc32c("123456789"), 0xe3069283);
  const char* kept = std::getenv("LOCKSTEP_TENSORBOARD_FOLDER");
  const fs::path run = kept != nullptr ? kept : folder;
  TensorBoardTracker tracker(run);
  tracker.log_config(settings());
  tracker.log(1, {{"loss", 0.25}, {"nan", kNan}, {"up", 1e300}});
  tracker.log_image(300, "samples", picture());
  tracker.log_text(4, kOddName, kOddName);
  const StateDict state = tracker.state_dict();
  tracker.log(2, {{"loss", 99}});
  tracker.load_state_dict(state);
  tracker.log(2, {{"loss", -1.5}});

  const std::vector<Field> events = events_in(run);
  ASSERT_EQ(events.size(), 5);
  const Field plugin = events[0][5][1][9][1];
  EXPECT_EQ(plugin[1].bytes, "hparams");
  std::map<std::string, Field> hparams;
  for (const Field& entry : plugin[2][3].all(1)) hparams[entry[1].bytes] = entry[2];
  EXPECT_EQ(hparams.at("lr")[2].as<double>(), 0.001);
  EXPECT_EQ(hparams.at("layers")[2].as<double>(), 6);
  EXPECT_EQ(hparams.at("tied")[4].as<int64_t>(), 1);
  EXPECT_EQ(hparams.at("limit")[3].bytes, "Infinity");
  EXPECT_EQ(hparams.at("seed")[3].bytes, "9223372036854775807");
  EXPECT_EQ(hparams.at(kOddNameRead)[3].bytes, "x");

  const std::vector<Field> scalars = events[1][5].all(1);
  EXPECT_EQ(scalars.at(0)[1].bytes, "loss");
  EXPECT_EQ(scalars.at(0)[2].as<float>(), 0.25);
  EXPECT_TRUE(std::isnan(scalars.at(1)[2].as<float>()));
  EXPECT_EQ(scalars.at(2)[2].as<float>(), kInf);

  const Field image = events[2][5][1][4];
  data::save_image(picture(), folder / "expected.png");
  EXPECT_EQ(events[2][2].as<int64_t>(), 300);
  EXPECT_EQ((Steps{image[1].as<int64_t>(), image[2].as<int64_t>(), image[3].as<int64_t>()}),
            (Steps{2, 3, 3}));
  EXPECT_EQ(image[4].bytes, read_file(folder / "expected.png"));

  EXPECT_EQ(events[3][5][1][1].bytes, kOddNameRead);
  EXPECT_EQ(events[3][5][1][8][8].bytes, kOddNameRead);
  EXPECT_EQ(events[4][5][1][2].as<float>(), -1.5);
}

TEST_F(TensorBoard, ALogThatWasCutBackGetsALaterName) {
  TensorBoardTracker tracker(folder);
  tracker.log(1, {{"loss", 1}});
  const StateDict state = tracker.state_dict();
  tracker.log(2, {{"loss", 1}});
  const fs::path before = log_in<TensorBoardTracker>(folder);
  tracker.load_state_dict(state);
  EXPECT_GT(log_in<TensorBoardTracker>(folder), before);
}

TEST_F(TensorBoard, RefusesOneNameForTwoKindsOfData) {
  TensorBoardTracker tracker(folder);
  tracker.log(1, {{"x", 1}});
  EXPECT_TRUE(throws([&] { tracker.log_text(1, "x", ""); }, {"text as 'x'", "holds numbers"}));
}

TEST_F(TensorBoard, SharesAFolderWithJsonLinesAndMovesOnlyLogs) {
  write_file(folder / "notes.txt", "");
  for (int64_t run = 1; run <= 3; ++run) {
    JsonLinesTracker(folder).log(run, {{"x", 1}});
    TensorBoardTracker(folder).log(run, {{"x", 1}});
  }
  EXPECT_EQ(lines_in(folder / "previous-2").at(0)["step"], 2);
  EXPECT_EQ(events_in(folder / "previous-2").at(0)[2].as<int64_t>(), 2);
  EXPECT_EQ(file_count(), 5);
}

}  // namespace
}  // namespace lockstep::test
