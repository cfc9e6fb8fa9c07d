// Whole runs of samples/encoder_decoder's training function.

#include "encoder_decoder/tasks.h"
#include "support/ranks.h"
#include "support/reference.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

const fs::path kTinyModels = LOCKSTEP_TEST_DIR "/reference/t5";
const t5::Pairs kPairs = {{"the cat", "die katze"}, {"the dog", "der hund lief zur katze"}, {"sat", "saß"}};

fs::path folder(const char* name) { return fs::path(shared_folder()) / name; }
StateDict weights_in(const fs::path& folder) { return load_safetensors(folder / "model.safetensors"); }

samples::RunSettings fine_tuning(const char* variant, const char* out, int64_t steps) {
  return {.model = kTinyModels / variant,
          .out = folder(out),
          .steps = steps,
          .batch_size = 1,
          .lr = 0.01,
          .held_out = 0};
}

t5::Config tiny_byte_level() {
  return {.vocab_size = 384,
          .d_model = 8,
          .d_kv = 4,
          .d_ff = 8,
          .num_layers = 1,
          .num_decoder_layers = 1,
          .num_heads = 2};
}

samples::RunResult train(const samples::RunSettings& settings, training::AcceleratorOptions options = {},
                         const t5::Pairs& pairs = kPairs, bool freeze_encoder = false) {
  options.seed = 0;
  options.device = device();
  if (!options.group) options.group = dist::ProcessGroup();
  training::Accelerator accelerator(options);
  return t5::train(accelerator, pairs, settings,
                   {.architecture = tiny_byte_level(),
                    .freeze_encoder = freeze_encoder,
                    .limits = settings.model.empty() ? t5::Limits{4, 4} : t5::Limits{}});
}

TEST(T5Training, AFrozenEncoderKeepsItsBitsAndIsNotReduced) {
  on_ranks(2, [](const dist::ProcessGroup& group) {
    // Three pairs on two ranks: in the second step, one rank's batch is empty.
    const samples::RunSettings settings = fine_tuning("gated", "frozen", 3);
    const samples::RunResult frozen = train(settings, {.group = group}, kPairs, /*freeze_encoder=*/true);
    EXPECT_LT(frozen.loss, frozen.initial_loss);

    const StateDict after = weights_in(settings.out);
    int64_t decoder_bytes = 0;
    int64_t encoder_bytes = 0;
    for (const auto& [name, before] : weights_in(settings.model)) {
      const bool in_encoder = name.starts_with("encoder.") || name == "shared.weight";
      EXPECT_EQ(static_cast<bool>(identical(after.at(name), before)), in_encoder) << name;
      (in_encoder ? encoder_bytes : decoder_bytes) += 4 * before.numel();
    }
    const samples::RunResult whole = train(fine_tuning("gated", "whole", 1), {.group = group});
    EXPECT_GE(frozen.bytes_per_step, decoder_bytes);
    EXPECT_LT(frozen.bytes_per_step, decoder_bytes + encoder_bytes / 2);
    EXPECT_GE(whole.bytes_per_step - frozen.bytes_per_step, encoder_bytes);
  });
}

TEST(T5Training, WeighsEveryTokenAlikeHoweverPairsAreSpread) {
  on_ranks(2, [](const dist::ProcessGroup& group) {
    samples::RunSettings settings = fine_tuning("relu", "", 2);
    settings.out.clear();
    settings.optimizer = "adafactor";
    const t5::Pairs pairs = {kPairs[0], kPairs[1], kPairs[2], {"it's a fine day", "der"}};
    const double spread = train(settings, {.accumulation_steps = 2, .group = group}, pairs).loss;
    settings.batch_size = 4;
    EXPECT_NEAR(spread, train(settings, {}, pairs).loss, 2e-5);
  });
}

TEST(T5Training, ResumesToTheSameBits) {
  samples::RunSettings settings = {.out = folder("unbroken"), .steps = 3, .batch_size = 1, .warmup_steps = 2};
  const samples::RunResult unbroken = train(settings);

  settings.out = folder("resumed");
  settings.resume = true;
  settings.steps = 1;
  train(settings);
  settings.steps = 3;
  const samples::RunResult resumed = train(settings);
  EXPECT_TRUE(identical(weights_in(folder("resumed")), weights_in(folder("unbroken"))));
  EXPECT_EQ(resumed.loss, unbroken.loss);
  EXPECT_EQ(resumed.initial_loss, unbroken.initial_loss);

  EXPECT_TRUE(throws([&] { train(settings, {}, {{"a", "b"}, kPairs[1], {"c", "d"}}); },
                     {"cannot resume", "checksum"}));
  settings.lr = 0.5;
  EXPECT_TRUE(throws([&] { train(settings); }, {"cannot resume", "lr 0.001", "lr 0.5"}));
  settings.resume = false;
  EXPECT_TRUE(throws([&] { train(settings); }, {"earlier run", "--resume"}));
}

TEST(T5Training, ResumesARunWhoseIdsCameFromSentencePiece) {
  samples::RunSettings settings = fine_tuning("relu", "old", 1);
  {
    t5::TextModel loaded = t5::load_folder(settings.model);
    training::Accelerator accelerator({.seed = 0, .device = device(), .group = dist::ProcessGroup()});
    const samples::Task as_released = {
        .trained = loaded.model,
        .data = std::make_shared<t5::Examples>(kPairs, loaded.tokenizer),
        .loader = {.collate_fn = t5::collate},
        .loss = std::bind_front(t5::batch_loss, std::cref(loaded.model)),
        .default_lr = 0,
        .noun = "pairs",
        .describe =
            [](const samples::Indices&) {
              return "the encoder trained, and 3 pairs whose tokens have the checksum 1f";
            },
        .save = [](const fs::path&) {}};
    samples::fine_tune(accelerator, as_released, settings);
  }
  settings.resume = true;
  settings.steps = 2;
  EXPECT_TRUE(throws([&] { train(settings, {}, kPairs, /*freeze_encoder=*/true); }, {"cannot resume"}));
  EXPECT_NE(stderr_of([&] { EXPECT_EQ(train(settings).steps, 2); }).find("Release 0.1.0"), std::string::npos);
  // Its new save has today's checksum.
  EXPECT_TRUE(throws([&] { train(settings, {}, {{"a", "b"}, kPairs[1], kPairs[2]}); }, {"cannot resume"}));
}

TEST(T5Training, LearnsFromOnePairOnTwoRanks) {
  on_ranks(2, [](const dist::ProcessGroup& group) {
    const samples::RunResult result =
        train({.steps = 2, .lr = 0.02}, {.precision = BF16, .group = group}, {{"a", "b"}});
    EXPECT_LT(result.loss, result.initial_loss);
    EXPECT_EQ(result.skipped_steps, 0);
  });
}

TEST(T5Training, ReplacesNoModel) {
  fs::copy(kTinyModels / "relu", folder("mine"));
  fs::create_directory_symlink(folder("mine"), folder("link"));
  samples::RunSettings settings = fine_tuning("gated", "link", 1);
  settings.resume = true;
  EXPECT_TRUE(throws([&] { train(settings); }, {"already has a model.safetensors"}));
  settings.model = folder("mine");
  EXPECT_TRUE(throws([&] { train(settings); }, {"the model's own"}));
  EXPECT_TRUE(identical(weights_in(folder("mine")), weights_in(kTinyModels / "relu")));
}

}  // namespace
}  // namespace lockstep::test
