// The models of samples/language_model and samples/image_classifier against the values that
// reference/generate_hub.py took from `transformers`, PEFT and timm.

#include "hub/folders.h"
#include "image_classifier/resnet.h"
#include "language_model/blocks.h"
#include "support/reference.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

fs::path language_folder(const std::string& name, const std::string& changes = "{}") {
  fs::path folder = fresh_copy(hub_reference(name));
  hub::Tokenizer().save_pretrained(folder);
  patch_json(folder / "config.json", changes);
  return folder;
}

class LanguageModel : public testing::TestWithParam<std::string> {
 protected:
  Tensor loss(const lm::TextModel& loaded) const {
    loaded.model->to(device());
    return loaded.model->loss(ids_.slice(1, 0, -1), ids_.slice(1, 1));
  }

  const fs::path folder_ = language_folder(GetParam());
  const lm::TextModel loaded_ = lm::load_folder(folder_);
  const StateDict expected_ = load_safetensors(hub_reference(GetParam() + ".safetensors"), device());
  const Tensor ids_ = expected_.at("ids");
};

INSTANTIATE_TEST_SUITE_P(Families, LanguageModel, testing::Values("gpt2", "llama"),
                         [](const auto& info) { return info.param; });

TEST_P(LanguageModel, HasTheLossAndGradientsOfTransformers) {
  const StateDict gradients = section(expected_, "gradient.");
  ASSERT_GE(gradients.size(), 6U);
  for (const bool checkpointed : {false, true}) {
    loaded_.model->checkpoint_activations = checkpointed;
    loaded_.model->zero_grad();
    const Tensor value = loss(loaded_);
    EXPECT_NEAR(value.item(), expected_.at("loss").item(), 1e-5);
    value.backward();
    for (const auto& [name, parameter] : loaded_.model->named_parameters()) {
      if (!gradients.contains(name)) continue;
      EXPECT_TRUE(within(1e-4, parameter.grad(), gradients.at(name))) << name;
    }
  }
}

TEST_P(LanguageModel, GeneratesTheTokensOfTransformersAloneAndInAPaddedBatch) {
  loaded_.model->to(device());
  const auto next = std::bind_front(&lm::Model::next_logits, loaded_.model.get());
  const auto row = [](const Tensor& rows, int64_t i, int64_t length) {
    return rows[i].slice(0, 0, length).to_vector<int64_t>();
  };
  const Tensor greedy = expected_.at("greedy");
  EXPECT_EQ(hub::generate(next, {row(ids_, 0, 5), row(ids_, 1, 2)}, device(), {.max_new_tokens = 8}),
            (std::vector{row(greedy, 0, 8), row(greedy, 1, 8)}));
  EXPECT_EQ(hub::generate(next, {row(ids_, 1, 2)}, device(), {.max_new_tokens = 8})[0], row(greedy, 1, 8));
  // The longer row fills the 32 positions first.
  const auto long_ones = hub::generate(next, {std::vector<int64_t>(31, 7), std::vector<int64_t>(29, 7)},
                                       device(), {.max_length = 32});
  EXPECT_EQ(long_ones[0].size() + long_ones[1].size(), 4U);
}

TEST_P(LanguageModel, HasPeftsLossWithItsAdaptersAttachedOrMerged) {
  const fs::path adapters = hub_reference(GetParam() + "_lora");
  const double expected = expected_.at("lora_loss").item();
  EXPECT_NEAR(loss(lm::load_folder(adapters, F32, folder_)).item(), expected, 1e-5);
  EXPECT_TRUE(throws([&] { lm::load_folder(adapters); }, {"--base"}));

  loaded_.model->to(device());
  const hub::Lora lora = hub::Lora::from_pretrained(*loaded_.model, adapters);
  const Tensor value = loss(loaded_);
  EXPECT_NEAR(value.item(), expected, 1e-5);
  value.backward();
  for (const Tensor& matrix : lora.parameters()) EXPECT_GT(matrix.grad().norm().item(), 0) << matrix.name();
}

TEST_P(LanguageModel, IsWrittenBackUnderTheSameNames) {
  const fs::path out = fs::path(shared_folder()) / "out";
  loaded_.save(out);
  const hub::Weights before(folder_);
  const hub::Weights after(out);
  ASSERT_EQ(after.names(), before.names());
  for (const std::string& name : before.names())
    EXPECT_TRUE(identical(after.get(name), before.get(name).to(F32))) << name;
  EXPECT_EQ(hub::Config(out / "config.json").get<std::string>("dtype"), "float32");
}

TEST_P(LanguageModel, FrozenInBf16ItHasTheSameBitsAsUnderAutocast) {
  const amp::Autocast autocast(BF16);
  const NoGrad no_grad;
  loaded_.model->freeze();
  EXPECT_EQ(loss(lm::load_folder(folder_, BF16)).item(), loss(loaded_).item());
}

TEST(LanguageFolder, RefusesASettingThatItLacksByName) {
  for (const auto& [name, changes, part] : std::vector<std::array<std::string, 3>>{
           {"llama", R"({"model_type": "gemma"})", "gemma"},
           {"llama", R"({"rope_parameters": {"rope_type": "yarn"}})", "yarn"},
           {"llama", R"({"rope_scaling": {"type": "dynamic", "factor": 2}})", "dynamic"},
           {"llama", R"({"rope_parameters": {"factor": null}})", "factor"},
           {"llama", R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
           {"llama", R"({"hidden_act": "relu2"})", "relu2"},
           {"llama", R"({"quantization_config": {"bits": 4}})", "quantization_config"},
           {"llama", R"({"num_key_value_heads": 3})", "num_key_value_heads"},
           {"llama", R"({"is_causal": false})", "is_causal"},
           {"gpt2", R"({"add_cross_attention": true})", "add_cross_attention"},
           {"gpt2", R"({"architectures": ["GPT2ForSequenceClassification"]})",
            "GPT2ForSequenceClassification"},
           {"gpt2", R"({"n_embd": 65536})", "too small"}}) {
    const fs::path folder = language_folder(name, changes);
    EXPECT_TRUE(throws([&] { lm::load_folder(folder); }, {"config.json", part})) << changes;
  }
}

TEST(LanguageFolder, UntiesAHeadThatDiffersAndDropsAnEndTokenThatCannotOccur) {
  const fs::path folder = language_folder("llama", R"({"tie_word_embeddings": true})");
  patch_json(folder / "generation_config.json", R"({"eos_token_id": [50256, 3]})");
  const lm::TextModel loaded = lm::load_folder(folder);
  EXPECT_TRUE(identical(loaded.model->state_dict().at("lm_head.weight"),
                        hub::Weights(folder).get("lm_head.weight").to(F32)));
  EXPECT_EQ(loaded.ends, std::vector<int64_t>{3});
}

TEST(LanguageBlocks, PredictEveryTokenButTheFirstOnce) {
  const lm::TextModel bytes = lm::small_byte_level_model();
  const auto batch = [&](bool packs) {
    const lm::Blocks blocks({"abcd", "", "e", "fg"}, bytes, 2, packs);
    std::vector<data::Sample> rows(blocks.size());
    for (int64_t i = 0; i < blocks.size(); ++i) rows[i] = blocks.get(i);
    return lm::collate(rows);
  };
  EXPECT_TRUE(equals(batch(false)[0], {'a', 'b', 'c', 0, 'f', 0}));
  EXPECT_TRUE(equals(batch(false)[1], {'b', 'c', 'd', -100, 'g', -100}));
  EXPECT_TRUE(equals(batch(true)[1], {'b', 'c', 'd', 256, 'e', 256, 'f', 'g', 256, -100}));
  EXPECT_TRUE(throws([&] { lm::Blocks({"a"}, bytes, 2, false).size(); }, {"nothing to predict"}));
  EXPECT_TRUE(throws([&] { lm::Blocks({"ab"}, bytes, 257, false).size(); }, {"only 256 positions"}));
}

TEST(ResNets, HaveTheLogitsOfTimm) {
  const StateDict expected = load_safetensors(hub_reference("resnets.safetensors"), device());
  const std::map<std::string, resnet::Architecture> architectures = {
      {"resnet", {.depths = {1, 2, 1, 1}, .channels = 1}},
      {"resnext_d",
       {.depths = {1, 2, 1, 1},
        .bottleneck = true,
        .cardinality = 2,
        .deep_stem = {2, 2, 4},
        .avg_down = true,
        .channels = 1}}};
  for (const auto& [name, architecture] : architectures) {
    resnet::ResNet model(architecture, 3);
    hub::Weights(hub_reference(name)).load_into(model);
    model.to(device());
    model.eval();
    EXPECT_TRUE(matches(model(expected.at("images").to(F32)), expected.at(name), 2e-5)) << name;
  }
}

TEST(ResNets, AreKnownByTimmsNames) {
  const nn::SkipInit skip_init;
  // timm's own counts.
  for (const auto& [name, count] :
       {std::pair{"resnet18", 11689512}, {"resnet14t", 10081632}, {"resnext50d_32x4d", 25048136}}) {
    int64_t parameters = 0;
    for (const Tensor& weight : resnet::ResNet(*resnet::architecture_named(name), 1000).parameters())
      parameters += weight.numel();
    EXPECT_EQ(parameters, count) << name;
  }
  for (const char* name : {"resnet50_gn", "seresnet50", "resnet51q", "resnetrs50", "resnext50", "resnet50_2"})
    EXPECT_FALSE(resnet::architecture_named(name)) << name;
}

}  // namespace
}  // namespace lockstep::test
