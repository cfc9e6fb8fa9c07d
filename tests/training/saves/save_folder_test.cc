// A run deletes only its own saves, and never its last intact ones.

#include <filesystem>
#include <set>

#include "data/file_test.h"
#include "support/support.h"
#include "training/accelerator/accelerator_test.h"

namespace lockstep::test {
namespace {

class SaveFolderTest : public testing::Test {
 protected:
  /// Takes `count` steps, each of which lowers the weight by 1 and is saved.
  void train(Descent& run, int count, int64_t keep = 2) const {
    for (int i = 0; i < count; ++i) {
      run.step(1);
      run.accelerator.save_state(folder, {.keep = keep});
    }
  }

  /// The weights of the saves in a folder, each of which has to load.
  static std::set<double> weights_in(const std::filesystem::path& saves) {
    std::set<double> weights;
    for (const auto& entry : std::filesystem::directory_iterator(saves)) {
      if (!entry.path().filename().string().starts_with("save-")) continue;
      Descent reader;
      reader.accelerator.load_state(entry.path());
      weights.insert(reader.w());
    }
    return weights;
  }

  void finished_run(int steps, int64_t keep = 2) const {
    Descent run;
    train(run, steps, keep);
  }

  void damage(const char* save) const {
    std::string bytes = read_file(folder / save / "model.safetensors");
    bytes.back() ^= 1;
    write_file(folder / save / "model.safetensors", bytes);
  }

  const std::filesystem::path folder = canonical(std::filesystem::path(shared_folder())) / "saves";
};

TEST_F(SaveFolderTest, ARunThatStartsAfreshMovesTheEarlierSavesAside) {
  finished_run(30);
  EXPECT_EQ(stderr_of([&] { finished_run(3); }),
            "lockstep: moved the saves that this run did not resume from to '" +
                (folder / "previous-1").string() + "'\n");
  stderr_of([&] { finished_run(1); });
  EXPECT_EQ(weights_in(folder), (std::set{-1.0}));
  EXPECT_EQ(weights_in(folder / "previous-1"), (std::set{-29.0, -30.0}));
  EXPECT_EQ(weights_in(folder / "previous-2"), (std::set{-2.0, -3.0}));
  EXPECT_EQ(read_file(folder / "previous-1" / "latest"), "save-000030\n");
}

TEST_F(SaveFolderTest, AResumedRunPrunesWhatCameBeforeItsSaveAndKeepsWhatCameAfter) {
  finished_run(4, 4);
  Descent run;
  run.accelerator.load_state(folder / "save-000002" / "");
  stderr_of([&] { train(run, 3); });
  EXPECT_EQ(weights_in(folder), (std::set{-4.0, -5.0}));
  EXPECT_EQ(weights_in(folder / "previous-1"), (std::set{-3.0, -4.0}));
}

TEST_F(SaveFolderTest, ASecondRunIsRefusedUntilTheFirstHasEnded) {
  Descent first;
  Descent second;
  train(first, 2);
  EXPECT_TRUE(throws([&] { train(second, 1); }, {"^save_state", "another run is saving"}));
  train(first, 1);
  EXPECT_EQ(weights_in(folder), (std::set{-2.0, -3.0}));
  first.accelerator.end_training();
  stderr_of([&] { train(second, 1); });
  EXPECT_EQ(weights_in(folder / "previous-1"), (std::set{-2.0, -3.0}));
}

TEST_F(SaveFolderTest, AnAcceleratorThatResumesTakesOverFromAnotherOfItsProcess) {
  Descent first;
  Descent second;
  train(first, 2);
  second.accelerator.load_state(folder);
  train(second, 1);
  EXPECT_TRUE(throws([&] { train(first, 1); }, {"another run has saved"}));
  EXPECT_EQ(weights_in(folder), (std::set{-2.0, -3.0}));
}

TEST_F(SaveFolderTest, AnotherRunsSavesOfTheSameNumbersAreNotPruned) {
  Descent first;
  train(first, 2);
  first.accelerator.end_training();
  std::filesystem::remove_all(folder);
  {
    Descent second;
    second.step(1);
    train(second, 2);
  }
  stderr_of([&] { train(first, 1, 1); });
  EXPECT_EQ(weights_in(folder / "previous-1"), (std::set{-2.0, -3.0}));
}

TEST_F(SaveFolderTest, AnotherProcessCanLoadButNotSave) {
  on_ranks(2, [&](const dist::ProcessGroup& group) {
    Descent run;
    if (group.rank() == 0) train(run, 2);
    group.barrier();
    if (group.rank() == 1) {
      run.accelerator.load_state(folder);
      EXPECT_TRUE(throws([&] { train(run, 1); }, {"another run is saving"}));
    }
    group.barrier();
  });
}

TEST_F(SaveFolderTest, AfterAFallbackTheDamagedSaveDoesNotCountAsKept) {
  finished_run(2);
  damage("save-000002");
  Descent run;
  const std::string report = stderr_of([&] {
    run.accelerator.load_state(folder);
    train(run, 1);
  });
  EXPECT_EQ(weights_in(folder), (std::set{-1.0, -2.0}));
  EXPECT_TRUE(exists(folder / "previous-1" / "save-000002")) << report;
}

TEST_F(SaveFolderTest, NorDoesOneThatIsDamagedWhileTheRunGoesOn) {
  Descent run;
  train(run, 2);
  damage("save-000002");
  EXPECT_NE(stderr_of([&] { train(run, 1); }).find("does not match its checksum"), std::string::npos);
  EXPECT_EQ(weights_in(folder), (std::set{-1.0, -3.0}));
}

TEST_F(SaveFolderTest, ManySavesAreKeptAndPrunedWithoutBeingListed) {
  Descent run;
  train(run, 70, 66);
  EXPECT_FALSE(exists(folder / "save-000004"));
  EXPECT_TRUE(exists(folder / "save-000005"));
  remove_all(folder);
  train(run, 2, 66);
  EXPECT_EQ(weights_in(folder), (std::set{-71.0, -72.0}));
}

TEST_F(SaveFolderTest, AFolderForEachSaveDoesNotUseUpTheDescriptors) {
  Descent run;
  const int64_t before = count_entries("/proc/self/fd");
  for (int i = 0; i < 40; ++i) run.accelerator.save_state(folder / std::to_string(i));
  EXPECT_LE(count_entries("/proc/self/fd"), before + 16);
}

TEST_F(SaveFolderTest, ALoadNamesEachSettingThatItOverrides) {
  struct Parts : nn::Module {
    nn::Linear& encoder = child("encoder", nn::Linear(1, 1));
    nn::Linear& decoder = child("decoder", nn::Linear(1, 1));
  } model;
  Accelerator accelerator(here());
  optim::SGD optimizer(model.parameters(), {.lr = 0.5});
  accelerator.prepare("model", model);
  accelerator.prepare("optimizer", optimizer);
  model.encoder.freeze();
  accelerator.save_state(folder);
  model.encoder.unfreeze();
  model.decoder.freeze();
  model.encoder.bias.requires_grad_(false);
  optimizer.set_lr(0.25);
  EXPECT_EQ(stderr_of([&] { accelerator.load_state(folder); }),
            "lockstep: load_state overrode the program's settings: in 'optimizer' the lr 0.25 becomes 0.5; "
            "model/decoder becomes unfrozen; model/encoder becomes frozen; model/encoder.bias gets "
            "requires_grad_(true); to keep yours, set them after loading\n");
  EXPECT_EQ(optimizer.lr(), 0.5);
  EXPECT_FALSE(model.encoder.weight.requires_grad());
  EXPECT_EQ(stderr_of([&] { accelerator.load_state(folder); }), "");
}

}  // namespace
}  // namespace lockstep::test
