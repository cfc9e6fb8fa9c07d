// Usage: pretrained write|open|images FOLDER
// `write` leaves a model, its tokenizer and adapters in FOLDER, and `open` checks <lockstep/hub.h> on them.
// `images` checks the image readers, and leaves pictures and a ResNet there.

#include "../0.1.0/expect.h"
#include "headers.h"

using namespace lockstep;
using namespace held;
namespace fs = std::filesystem;

namespace {

using Ids = std::vector<int64_t>;
using Names = std::vector<std::string>;

struct Net : nn::Module {
  nn::Linear& proj = child("proj", nn::Linear(2, 1, {.bias = false}));
  nn::Linear& other = child("other", nn::Linear(1, 1, {.bias = false}));
};

void write_folders(const fs::path& folder) {
  Net net;
  net.load_state_dict({{"proj.weight", arange(1.0, 3.0).view({1, 2})}, {"other.weight", ones({1, 1})}});
  hub::Config config;
  config.set("eos_token_id", int64_t{3});
  config.set("rope/factor", 0.5);
  config.set("kind", "b");
  hub::save_pretrained(net, config, folder, {.transposed = {"proj.weight"}});
  hub::Tokenizer().save_pretrained(folder);
  const hub::Lora lora(net, {.r = 4,
                             .lora_alpha = 6,
                             .lora_dropout = 0.5,
                             .target_modules = {"proj"},
                             .use_rslora = true,
                             .base_model_name_or_path = "base",
                             .task_type = "CAUSAL_LM",
                             .fan_in_fan_out = true});
  for (const Tensor& weight : lora.parameters()) nn::init::ones_(weight);
  lora.save_pretrained(folder / "adapters");
}

void check_folders(const fs::path& folder) {
  hub::Config config(folder / "config.json");
  expect(config.integer("eos_token_id", 0, 1, 9) == 3 && config.number("rope/factor", 0, 0, 1) == 0.5);
  expect(config.choice("kind", {"a", "b"}) == "b" && config.get("absent", true));
  config.expect("kind", hub::Config::Value("b"));
  expect_refusal([&] { config.refuse("kind", "a"); });
  config.erase("kind");
  config.save("copy.json");
  expect(!hub::Config("copy.json").contains("kind") &&
         hub::Config("copy.json").get<Ids>("eos_token_id") == Ids{3});
  expect(hub::read_eos_token_id(folder) == Ids{3});

  hub::Weights weights(folder);
  expect(weights.names() == Names{"other.weight", "proj.weight"} && weights.numel() == 3);
  expect(weights.get("proj.weight").shape() == Shape{2, 1} && !weights.equal("proj.weight", "other.weight"));
  Net net;
  weights.load_into(net, {{"proj.weight"}});
  weights.rename("other.weight", "weight");
  weights.erase("proj.weight");
  weights.load_into(net.other);
  expect(weights.contains("weight"));

  // Each element of B A is 4, and the scale is 6 / sqrt(4).
  hub::Lora lora = hub::Lora::from_pretrained(net, folder / "adapters");
  expect_values(net.proj(eye(2)), {13, 14});
  lora.merge_and_unload();
  expect_values(cat({net.proj.weight[0], net.proj(ones({2}))}), {13, 14, 27});
  for (const auto& o :
       both_ways<hub::LoraConfig>({4, 6, 0.5, {"proj"}, true, "base", "CAUSAL_LM", true}, lora.config()))
    expect(o.r == 4 && o.lora_alpha == 6 && o.lora_dropout == 0.5 && o.use_rslora &&
           o.task_type == "CAUSAL_LM");
  expect(hub::Lora(net).parameters().size() == 4);

  const hub::Tokenizer tokenizer(folder);
  expect(tokenizer.size() == 257 && tokenizer.decode(tokenizer.encode("a<|endoftext|>")) == "a<|endoftext|>");
  for (const auto& o : both_ways<hub::DecodeOptions>({true}, {.skip_special_tokens = true}))
    expect(tokenizer.decode({'a', 256}, o) == "a");
  for (const auto& o :
       both_ways<hub::EncodeOptions>({false, 2}, {.add_special_tokens = false, .max_length = 2}))
    expect(hub::Tokenizer::byt5().encode("abc", o) == Ids{'a' + 3, 'b' + 3});
  std::ofstream("texts.jsonl") << R"({"text": "a", "other": "b"})" << '\n';
  expect(hub::read_texts("texts.jsonl") == Names{"a"} &&
         hub::read_texts("texts.jsonl", "other") == Names{"b"});
}

void check_generation() {
  // The likeliest token is the number of tokens so far.
  const hub::NextLogits count = [](const Tensor& ids, const Tensor& /*mask*/, hub::DynamicCache& cache) {
    const Tensor seen = ids.to(DType::F32).view({1, 1, -1, 1});
    const auto [keys, values] = cache.update(seen, seen, 0);
    expect(keys.size(2) == cache.get_seq_length() && values.size(2) == cache.get_seq_length(0));
    return one_hot(tensor(Ids{keys.size(2)}), 300).to(DType::F32);
  };
  expect(hub::generate(count, {{0}}, Device())[0].size() == 256);
  for (const auto& o :
       both_ways<hub::GenerationConfig>({3, 6, {2}, true, 0.5, 1, 0.9, 7}, {.max_new_tokens = 3,
                                                                            .max_length = 6,
                                                                            .eos_token_id = {2},
                                                                            .do_sample = true,
                                                                            .temperature = 0.5,
                                                                            .top_k = 1,
                                                                            .top_p = 0.9,
                                                                            .seed = 7})) {
    const auto after = [&](size_t length) { return hub::generate(count, {Ids(length)}, Device(), o)[0]; };
    expect(after(1) == Ids{1, 2} && after(3) == Ids{3, 4, 5} && after(5) == Ids{5} && o.top_p == 0.9);
  }
}

void check_images(const fs::path& folder) {
  for (const char* name : {"dark/0.png", "light/0.png", "light/1.png", "light/2.png"}) {
    const fs::path file = folder / "pictures" / name;
    create_directories(file.parent_path());
    data::save_image(full({3, 8, 8}, name[0] == 'l' ? 1.0 : 0.0), file);
  }
  const data::ImageFolder plain(folder / "pictures");
  expect(plain.size() == 4 && plain.classes() == Names{"dark", "light"} && plain.samples()[1].second == 1);
  expect_alike(data::read_image(plain.samples()[1].first), full({3, 8, 8}, 255));
  constexpr auto kBicubic = data::InterpolationMode::Bicubic;
  for (const auto& o : both_ways<data::ImageTransform>(
           {1, true, 0.9, kBicubic, {0, 0.5, 2}, {1, 2, 4}, {0.5, 1}, {1, 2}, 0}, {.size = 1,
                                                                                   .is_training = true,
                                                                                   .crop_pct = 0.9,
                                                                                   .interpolation = kBicubic,
                                                                                   .mean = {0, 0.5, 2},
                                                                                   .std = {1, 2, 4},
                                                                                   .scale = {0.5, 1},
                                                                                   .ratio = {1, 2},
                                                                                   .hflip = 0})) {
    expect_values(data::ImageFolder(folder / "pictures", o).get(1)[0], {1, 0.25, -0.25});
    expect(o.crop_pct == 0.9 && o.ratio[1] == 2 && o.interpolation != data::InterpolationMode::Bilinear);
  }

  // timm's resnet10 without a head. Its weights are 0, so a head can learn only its bias.
  StateDict state;
  const auto add = [&](const std::string& conv, const std::string& norm, const Shape& shape) {
    state[conv + ".weight"] = zeros(shape, {.dtype = DType::BF16});
    for (const auto& [key, value] : nn::BatchNorm2d(shape[0]).state_dict())
      state[(norm + ".").append(key)] = value;
  };
  add("conv1", "bn1", {64, 3, 7, 7});
  for (int64_t i = 1, in = 64, out = 64; i <= 4; ++i, in = out, out *= 2) {
    const std::string block = "layer" + std::to_string(i) + ".0.";
    add(block + "conv1", block + "bn1", {out, in, 3, 3});
    add(block + "conv2", block + "bn2", {out, out, 3, 3});
    if (i > 1) add(block + "downsample.0", block + "downsample.1", {out, in, 1, 1});
  }
  create_directories(folder / "resnet");
  save_safetensors(state, folder / "resnet/model.safetensors");
  std::ofstream(folder / "resnet/config.json")
      << R"({"architecture": "resnet10", "num_classes": 0, "pretrained_cfg": {"crop_pct": 1}})";
}

}  // namespace

int main(int argc, char** argv) {
  return status_of([&] {
    const std::string task = argc == 3 ? argv[1] : "";
    if (task == "write") return write_folders(argv[2]);
    if (task == "images") return check_images(argv[2]);
    if (task != "open") throw Error("usage: pretrained write|open|images FOLDER");
    check_folders(argv[2]);
    check_generation();
  });
}
