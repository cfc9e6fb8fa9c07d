#include "hub/folders.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

nn::Sequential two_layers() {
  const GeneratorGuard seeded{Generator(1)};
  nn::Sequential model(nn::Linear(40, 30), nn::Tanh(), nn::Linear(30, 20));
  model.to(device());
  return model;
}

void randomize(const hub::Lora& lora) {
  for (const Tensor& parameter : lora.parameters()) nn::init::normal_(parameter, 0, 0.2);
}

TEST(Lora, AddsTheScaledProductWhileItLivesAndMergesToTheSame) {
  nn::Linear layer(4, 3);
  layer.to(device());
  const Tensor x = sample({5, 4}, F32);
  const Tensor before = layer(x).detach();
  {
    const hub::Lora fresh(layer, {.r = 2});
    EXPECT_TRUE(identical(layer(x).detach(), before));
    randomize(fresh);
  }
  EXPECT_TRUE(identical(layer(x), before));

  hub::Lora lora(layer, {.r = 2, .lora_alpha = 6});
  randomize(lora);
  const Tensors up_and_down = lora.parameters();
  const Tensor expected = (before + 3 * linear(x, matmul(up_and_down[0], up_and_down[1]))).detach();
  EXPECT_TRUE(matches(layer(x), expected));
  for (int twice = 0; twice < 2; ++twice) {
    lora.merge_and_unload();
    EXPECT_TRUE(matches(layer(x), expected));
    EXPECT_FALSE(layer(x).requires_grad());
  }
}

TEST(Lora, AFrozenModelInBf16HasNoGradientMomentOrTraffic) {
  on_ranks(2, [](const dist::ProcessGroup& group) {
    nn::Sequential model = two_layers();
    model.to(BF16);
    const Tensor first = model.parameters()[0].detach().clone();
    hub::Lora lora(model, {.r = 1});
    optim::AdamW optimizer(lora.parameters(), {.lr = 0.05});
    training::Accelerator accelerator({.precision = BF16, .device = device(), .group = group});
    accelerator.prepare("lora", lora);
    accelerator.prepare("optimizer", optimizer);
    const Tensor x = ones({2, 40}, on_device(F32));
    Values losses;
    int64_t bytes = 0;
    for (int step = 0; step < 4; ++step) {
      bytes = group.bytes_communicated();
      const auto autocast = accelerator.autocast();
      const Tensor loss = square(model(x).to(F32)).mean();
      accelerator.backward(loss);
      for (const Tensor& weight : model.parameters()) EXPECT_FALSE(weight.grad().defined());
      accelerator.step(optimizer);
      losses.push_back(loss.item());
    }
    EXPECT_LT(losses.back(), losses.front());
    EXPECT_TRUE(identical(model.parameters()[0].detach(), first));
    EXPECT_LT(group.bytes_communicated() - bytes, 4 * 30 * 20);  // the smaller layer alone would be more
  });
}

TEST(Lora, LoadsWhatItSavedAndDropsOutOnlyInTraining) {
  nn::Sequential model = two_layers();
  hub::Lora lora(model,
                 {.r = 3, .lora_alpha = 5, .lora_dropout = 0.5, .target_modules = {"2"}, .use_rslora = true});
  randomize(lora);
  lora.save_pretrained(shared_folder());
  const StateDict stored = load_safetensors(fs::path(shared_folder()) / "adapter_model.safetensors");
  EXPECT_EQ(stored.size(), 2U);
  EXPECT_EQ(stored.at("base_model.model.2.lora_B.weight").shape(), (Shape{20, 3}));

  nn::Sequential other = two_layers();
  const hub::Lora loaded = hub::Lora::from_pretrained(other, shared_folder());
  const Tensor x = sample({2, 40}, F32);
  EXPECT_FALSE(identical(other(x).detach(), model(x).detach()));
  lora.eval();
  EXPECT_TRUE(identical(other(x).detach(), model(x).detach()));
}

TEST(Lora, RefusesByNameAndLeavesTheModelAsItWas) {
  nn::Sequential model = two_layers();
  const Tensor x = sample({2, 40}, F32);
  const Tensor before = model(x).detach();
  EXPECT_TRUE(throws([&] { hub::Lora(model, {.target_modules = {"0", "q_proj"}}).config(); }, {"q_proj"}));
  EXPECT_TRUE(throws([&] { hub::Lora(model, {.r = 0}).config(); }, {"r must be"}));
  for (const auto& [changes, part] :
       std::vector<std::pair<std::string, std::string>>{{R"({"use_dora": true})", "use_dora"},
                                                        {R"({"bias": "all"})", "bias"},
                                                        {R"({"alpha_pattern": {"0": 2}})", "alpha_pattern"},
                                                        {R"({"init_lora_weights": "pissa"})", "pissa"},
                                                        {R"({"peft_type": "IA3"})", "IA3"},
                                                        {R"({"r": 4})", "lora_A"}}) {
    nn::Sequential other = two_layers();
    hub::Lora(other).save_pretrained(shared_folder());
    patch_json(fs::path(shared_folder()) / "adapter_config.json", changes);
    EXPECT_TRUE(throws([&] { hub::Lora::from_pretrained(model, shared_folder()); }, {part})) << changes;
  }
  EXPECT_TRUE(
      throws([&] { hub::Lora::from_pretrained(model, hub_reference("gpt2_lora")); }, {"transformer.h.0"}));
  EXPECT_TRUE(model(x).requires_grad());
  EXPECT_TRUE(identical(model(x).detach(), before));

  nn::Sequential tied;
  const nn::Embedding& table = tied.append(nn::Embedding(3, 2));
  tied.append(nn::Linear(2, 3)).weight = table.weight;
  EXPECT_TRUE(throws([&] { hub::Lora(tied).config(); }, {"tied"}));
}

}  // namespace
}  // namespace lockstep::test
