// A checkpoint's files: damage, kills, full disks, pruning and the format.
#include <set>

#include <nlohmann/json.hpp>
#include <zlib.h>

#include "data/file_test.h"
#include "training/accelerator/accelerator_test.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

Names names_in(const fs::path& folder) {
  Names names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

/// Two saves, with the weights -1 and -2.
class SaveFiles : public testing::Test {
 protected:
  void SetUp() override {
    for (int i = 0; i < 2; ++i) {
      run.step(1);
      newest = run.accelerator.save_state(folder);
    }
  }

  /// The weight that a new run gets. What it prints goes to `report`.
  double load(const fs::path& from) {
    Descent resumed;
    testing::internal::CaptureStderr();
    EXPECT_NO_THROW(resumed.accelerator.load_state(from));
    report = testing::internal::GetCapturedStderr();
    return resumed.w();
  }

  void expect_fallback(const std::string& file, const std::string& content, const std::string& problem) {
    const std::string intact = read_file(newest / file);
    write_file(newest / file, content);
    EXPECT_EQ(load(folder), -1) << file;
    EXPECT_NE(report.find((newest / file).string() + "' " + problem), std::string::npos) << report;
    write_file(newest / file, intact);
  }

  /// The newest manifest after `edit`, with a checksum made as the docs describe.
  std::string edited_manifest(const std::function<void(nlohmann::json&)>& edit) const {
    nlohmann::json manifest = nlohmann::json::parse(read_file(newest / "manifest.json"));
    manifest.erase("crc32");
    edit(manifest);
    const std::string compact = manifest.dump();
    manifest["crc32"] = crc32_z(0, reinterpret_cast<const Bytef*>(compact.data()), compact.size());
    return manifest.dump();
  }

  const fs::path folder = fs::path(shared_folder()) / "new" / "saves";
  Descent run;
  fs::path newest;
  std::string report;
};

TEST_F(SaveFiles, AreNumberedAndLoadByFolderOrOneByOne) {
  EXPECT_EQ(names_in(folder), (Names{"latest", "save-000001", "save-000002"}));
  EXPECT_EQ(names_in(newest), (Names{"_rank-0.safetensors", "_scaler.safetensors", "manifest.json",
                                     "model.safetensors", "optimizer.safetensors"}));
  EXPECT_EQ(read_file(folder / "latest"), "save-000002\n");
  EXPECT_EQ(load(folder), -2);
  EXPECT_EQ(report, "");
  EXPECT_EQ(load(folder / "save-000001"), -1);
  EXPECT_TRUE(throws([&] { run.accelerator.save_state(newest); }, {"is a save itself"}));
}

TEST_F(SaveFiles, DamageToAnyFileIsReportedByNameAndThePreviousSaveLoads) {
  for (const std::string& file : names_in(newest)) {
    std::string content = read_file(newest / file);
    expect_fallback(file, content.substr(0, content.size() / 2), "");
    content[content.size() - 4] ^= 1;
    expect_fallback(file, content, "");
  }
  remove(newest / "model.safetensors");
  EXPECT_EQ(load(folder), -1);
  EXPECT_NE(report.find("model.safetensors' is missing"), std::string::npos) << report;
}

TEST_F(SaveFiles, AManifestHasAChecksumAndLimitsAndCannotPointOutside) {
  std::string altered = read_file(newest / "manifest.json");
  altered.replace(altered.find("\"steps\": 2"), 10, "\"steps\": 3");
  expect_fallback("manifest.json", altered, "does not match its own checksum");
  expect_fallback("manifest.json", std::string(100000, '['), "is nested too deeply");
  expect_fallback("manifest.json", std::string((16 << 20) + 1, ' '), "has 16777217 bytes");
  expect_fallback("manifest.json", "[]", "is not the manifest");
  expect_fallback("manifest.json", edited_manifest([](auto& m) { m["world_size"] = -1; }),
                  "has an invalid world_size");
  expect_fallback("manifest.json", edited_manifest([](auto& m) { m["world_size"] = INT32_MAX; }),
                  "has a missing");
  expect_fallback("manifest.json", edited_manifest([](auto& m) { m["tied"] = 3; }),
                  "has a missing or invalid");
  expect_fallback("manifest.json", edited_manifest([](auto& m) { m["objects"]["../x"] = "model"; }),
                  "has the invalid name");
  write_file(newest / "manifest.json", "\xef\xbb\xbf" + edited_manifest([](auto&) {}) + "\r\n");
  EXPECT_EQ(load(folder), -2);
}

TEST_F(SaveFiles, ANewerFormatIsRefusedByNumberWithoutFallingBack) {
  write_file(newest / "manifest.json", R"({"format": "lockstep-checkpoint", "version": 7})");
  EXPECT_TRUE(
      throws([&] { run.accelerator.load_state(folder); }, {"^load_state", "version 7", "up to version 1"}));
}

TEST_F(SaveFiles, WithoutAnIntactSaveEachDamagedFileIsNamed) {
  write_file(newest / "model.safetensors", "");
  EXPECT_TRUE(
      throws([&] { run.accelerator.load_state(newest); }, {"save-000002/model.safetensors' has 0 bytes"}));
  remove(folder / "save-000001" / "manifest.json");
  testing::internal::CaptureStderr();
  EXPECT_TRUE(throws([&] { run.accelerator.load_state(folder); },
                     {"no intact save", "save-000002/model.safetensors", "save-000001/manifest.json"}));
  testing::internal::GetCapturedStderr();
  EXPECT_FALSE(run.accelerator.has_state(folder / "nowhere"));
  EXPECT_TRUE(throws([&] { run.accelerator.load_state(folder / "nowhere"); }, {"no save in", "nowhere"}));
}

TEST_F(SaveFiles, LatestIsFollowedOnlyToASaveOfItsFolder) {
  write_file(folder / "latest", "save-000001\r\n");
  EXPECT_EQ(load(folder), -1);
  write_file(folder / "latest", "../saves/save-000001");
  EXPECT_EQ(load(folder), -2);
  EXPECT_NE(report.find("latest' does not name a save"), std::string::npos) << report;
  remove(folder / "latest");
  EXPECT_EQ(load(folder), -2);
}

TEST_F(SaveFiles, AFullDiskLeavesTheFolderAsItWas) {
  run.step(1);
  const Names before = names_in(folder);
  // The first limit stops a tensor file, and the second only the manifest.
  for (const rlim_t limit : {rlim_t{16}, rlim_t{file_size(newest / "manifest.json") - 50}}) {
    const FullDisk full(limit);
    EXPECT_TRUE(throws([&] { run.accelerator.save_state(folder, {.keep = 1}); },
                       {"^save_state", limit == 16 ? ".safetensors" : "manifest.json", "too large"}));
  }
  EXPECT_EQ(names_in(folder), before);
  EXPECT_EQ(load(folder), -2);
}

TEST_F(SaveFiles, PruningRemovesOnlyOurOwnOldSaves) {
  create_directory(folder / "save-000005");
  write_file(folder / "save-000005" / "manifest.json", "{}");
  copy(newest, folder / "best");
  create_directory_symlink("best", folder / "save-000004");
  EXPECT_EQ(run.accelerator.save_state(folder), folder / "save-000006");
  EXPECT_EQ(names_in(folder),
            (Names{"best", "latest", "save-000002", "save-000004", "save-000005", "save-000006"}));
  run.accelerator.save_state(folder, {.keep = 1});
  EXPECT_EQ(names_in(folder), (Names{"best", "latest", "save-000004", "save-000005", "save-000007"}));
  EXPECT_EQ(load(folder / "best"), -2);
  EXPECT_TRUE(throws([&] { run.accelerator.save_state(folder, {.keep = 0}); }, {"keep must be at least 1"}));
}

TEST(SaveFilesOnRanks, AKillDuringASaveLeavesThePreviousOne) {
  const auto body = [](int rank) {
    Descent run({.device = Device::cpu(), .group = dist::init_process_group()});
    run.step(1);
    run.accelerator.save_state(shared_folder(), {.keep = 1});
    run.step(1);
    std::optional<FullDisk> trap;
    if (rank == 0) {
      trap.emplace(300);  // in the middle of the optimizer's file
      std::signal(SIGXFSZ, [](int) { std::raise(SIGKILL); });
    }
    EXPECT_THROW(run.accelerator.save_state(shared_folder(), {.keep = 1}), dist::CommunicationError);
  };
  on_processes(2, body, 0);
  if (is_rank()) return;
  EXPECT_EQ(names_in(shared_folder()), (Names{".lockstep-save-000002", "latest", "save-000001"}));
  Descent resumed;
  resumed.accelerator.load_state(shared_folder());
  EXPECT_EQ(resumed.w(), -1);
  resumed.accelerator.save_state(shared_folder());
  EXPECT_EQ(names_in(shared_folder()), (Names{"latest", "save-000001", "save-000002"}));
}

/// Fails where it is told to.
struct Fussy {
  StateDict state_dict() const { return refuses_to_save ? throw Error("not saving") : StateDict(); }
  void load_state_dict(const StateDict& /*state*/) {
    if (std::exchange(refuses_to_load, false)) throw Error("not loading");
  }
  bool refuses_to_save = false;
  bool refuses_to_load = false;
};

TEST(SaveFilesOnRanks, AFailureOnOneRankIsAnErrorOnAll) {
  on_ranks(2, [](const dist::ProcessGroup& group) {
    const fs::path folder = shared_folder();
    const bool at_fault = group.rank() == 1;
    Descent run({.group = group});
    Fussy fussy;
    training::Metric collective(group);
    run.accelerator.prepare("fussy", fussy);
    run.accelerator.prepare("metric", collective);
    run.accelerator.save_state(folder);
    run.step(1);
    const fs::path newest = run.accelerator.save_state(folder);
    run.step(1);
    synchronize(device());  // the emulator's NCCL works through a file, which the limit would hit too
    {
      const FullDisk full(at_fault ? 16 : 1 << 20);
      EXPECT_TRUE(throws([&] { run.accelerator.save_state(folder); }, {"_rank-1.safetensors"}));
    }
    EXPECT_TRUE(
        throws([&] { run.accelerator.save_state(at_fault ? folder / "own" : folder); }, {"that they share"}));
    fussy.refuses_to_save = at_fault;
    EXPECT_TRUE(
        throws([&] { run.accelerator.save_state(folder); }, {at_fault ? "not saving" : "save_state"}));
    fussy = {.refuses_to_load = at_fault};
    EXPECT_TRUE(throws([&] { run.accelerator.load_state(folder); }, {"'fussy'", "not loading"}));
    EXPECT_EQ(run.w(), -2);
    EXPECT_EQ(run.optimizer.applied_steps(), 2);

    if (at_fault) write_file(newest / "_rank-1.safetensors", "");
    run.accelerator.wait_for_everyone();
    run.accelerator.load_state(folder);
    EXPECT_EQ(run.w(), 0);
    run.step(1);
    EXPECT_EQ(run.w(), -1);
  });
}

/// checkpoint_v1/ holds every kind of state. Never regenerate it: it stands for the checkpoints that users
/// have.
TEST(SaveFormat, Version1LoadsForEver) {
  Accelerator accelerator(here({.precision = F16, .seed = 0}));
  struct Model : nn::Module {
    Weights& embed = child("embed", Weights({0, 0}));
    Weights& head = child("head", Weights({0, 0}));
    Weights& fixed = child("fixed", Weights({0}));
    Weights& constant = child("constant", Weights({0}));
  } model;
  model.head.w = model.embed.w;
  Weights unprepared;
  unprepared.to(device());
  optim::Adam optimizer(model.parameters());
  optim::SGD other_optimizer(unprepared.parameters(), {.momentum = 0.5});
  optim::ReduceLROnPlateau scheduler(optimizer, {.factor = 0.5, .patience = 0});
  data::DataLoader loader = numbers(6, {.batch_size = 2, .seed = 7});
  training::JsonLinesTracker log(shared_folder());
  training::Metric metric(accelerator.group());
  Generator noise(0);
  Tensor average;
  std::string note;
  int64_t count = 0;
  double best = 0;
  accelerator.prepare("model", model);
  accelerator.prepare("optimizer", optimizer);
  accelerator.prepare("other_optimizer", other_optimizer);
  accelerator.prepare("scheduler", scheduler);
  accelerator.prepare("loader", loader);
  accelerator.prepare("log", log);
  accelerator.prepare("metric", metric);
  accelerator.prepare("noise", noise);
  accelerator.prepare("average", average);
  accelerator.prepare("note", note);
  accelerator.prepare("count", count);
  accelerator.prepare("best", best);
  const fs::path lines = fs::path(shared_folder()) / "metrics.jsonl";
  const std::string logged = "{\"step\":1,\"values\":{\"loss\":0.5}}\n";
  write_file(lines, logged + "after the save");
  accelerator.load_state(LOCKSTEP_TEST_DIR "/training/checkpoint_v1");

  // It began at [1, 2] and [0] with rates of 0.5, a loss scale of 1024, the seed 7 and a best metric of 3.
  // Then it took one batch, and one step with the gradients [1, -2] and [4].
  EXPECT_EQ(accelerator.steps(), 1);
  EXPECT_EQ(accelerator.loss_scale().item(), 1024);
  EXPECT_EQ(read_file(lines), logged);
  EXPECT_EQ(metric.compute(), 0.5);
  EXPECT_TRUE(equals(average, {5, 6}));
  EXPECT_EQ(std::tuple(note, count, best), std::tuple("version 1", -3, 0.1));
  EXPECT_TRUE(near(model.head.w, {0.5, 2.5}));
  EXPECT_FALSE(model.fixed.is_training() || model.constant.w.requires_grad());
  EXPECT_TRUE(near(optimizer.state_dict().at("0.exp_avg"), {0.1, -0.2}));
  EXPECT_EQ(loader.next().indices, (std::vector<int64_t>{2, 3}));
  EXPECT_TRUE(identical(default_generator().state_dict(), Generator(7).state_dict()));
  EXPECT_TRUE(identical(noise.state_dict(), Generator(8).state_dict()));
  accelerator.backward(model.head({1, -2}) + unprepared({0}));
  accelerator.step(optimizer, other_optimizer);
  EXPECT_TRUE(near(model.embed.w, {0, 3}));
  EXPECT_TRUE(equals(unprepared.w, {-3}));
  EXPECT_TRUE(scheduler.step(4));
}

}  // namespace
}  // namespace lockstep::test
