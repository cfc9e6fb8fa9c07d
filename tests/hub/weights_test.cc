#include "hub/folders.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

struct TiedPair : nn::Module {
  TiedPair() { head.weight = table.weight; }

  nn::Embedding& table = child("table", nn::Embedding(3, 2));
  nn::BatchNorm1d& norm = child("norm", nn::BatchNorm1d(2));
  nn::Linear& head = child("head", nn::Linear(2, 3));
};

TEST(HubConfig, ReadsNestedEntriesAndWritesTheOthersBack) {
  const fs::path file = fs::path(shared_folder()) / "config.json";
  write_file(file,
             "\ufeff"
             R"({"a": {"b": 2, "c": "x"}, "ends": 7, "none": null, "empty": {}, "kept": [1.5]})"
             "\r\n");
  hub::Config config(file);
  EXPECT_EQ(config.get("a/b", 0.0), 2);
  EXPECT_EQ(config.get<std::vector<int64_t>>("ends"), std::vector<int64_t>{7});
  EXPECT_EQ(config.integer("none/b", 5, 1, 9), 5);
  EXPECT_FALSE(config.contains("empty"));
  EXPECT_TRUE(throws([&] { config.integer("a/b", 5, 3, 9); },
                     {"config.json: a/b must be a whole number from 3 to 9, not 2"}));
  EXPECT_TRUE(throws([&] { config.choice("a/c", {"p", "q", "r"}); }, {R"("p", "q" or "r", not "x")"}));
  EXPECT_TRUE(throws([&] { config.get("a/c", true); }, {"true or false"}));

  const hub::Config before = config;
  config.set("ends/first", true);
  config.erase("a/c");
  config.save(file);
  EXPECT_TRUE(before.contains("a/c"));
  EXPECT_EQ(nlohmann::json::parse(read_file(file)).dump(),
            R"({"a":{"b":2},"empty":{},"ends":{"first":true},"kept":[1.5],"none":null})");
}

TEST(HubWeights, TiedTensorsAreStoredOnceAndLoadUnderEitherName) {
  const TiedPair saved;
  saved.norm.num_batches_tracked.fill_(5);
  hub::save_pretrained(saved, {}, shared_folder());
  hub::Weights weights(shared_folder());
  EXPECT_TRUE(weights.contains("table.weight") && !weights.contains("head.weight"));
  weights.rename("table.weight", "head.weight");
  TiedPair loaded;
  loaded.to(device());
  weights.load_into(loaded);
  loaded.to(Device::cpu());
  EXPECT_TRUE(identical(loaded.state_dict(), saved.state_dict()));
}

TEST(HubWeights, ALargeTransposedMatrixLoadsInPieces) {
  const nn::Linear saved(4100, 1000);
  const hub::WeightOptions options = {.transposed = {"weight"}};
  hub::save_pretrained(saved, {}, shared_folder(), options);
  const hub::Weights weights(shared_folder());
  EXPECT_TRUE(identical(weights.get("weight"), saved.weight.detach().transpose(0, 1)));

  nn::Linear loaded(4100, 1000);
  reset_peak_memory_stats(Device::cpu());
  const int64_t before = memory_stats(Device::cpu()).peak_bytes;
  weights.load_into(loaded, options);
  EXPECT_LT(memory_stats(Device::cpu()).peak_bytes - before, 6 << 20);  // of 16 MB
  EXPECT_TRUE(identical(loaded.state_dict(), saved.state_dict()));
}

TEST(HubWeights, AMismatchChangesNothing) {
  hub::save_pretrained(nn::Linear(2, 3), {}, shared_folder());
  hub::Weights weights(shared_folder());
  nn::Linear wider(4, 3);
  const Tensor bias = wider.bias.detach().clone();
  EXPECT_TRUE(throws([&] { weights.load_into(wider); }, {"weight is [3, 2]", "needs [3, 4]"}));
  EXPECT_TRUE(identical(wider.bias.detach(), bias));
  nn::Linear plain(2, 3, {.bias = false});
  EXPECT_TRUE(throws([&] { weights.load_into(plain); }, {"no place for", "bias"}));
  weights.erase("weight");
  EXPECT_TRUE(throws([&] { weights.load_into(plain); }, {"lacks", "weight"}));
}

TEST(HubWeights, ShardsMayBeLinksButTheIndexCannotLeaveItsFolder) {
  const fs::path folder = fs::path(shared_folder()) / "snapshot";
  create_directory(folder);
  for (const auto& file : fs::directory_iterator(hub_reference("llama")))
    create_symlink(file, folder / file.path().filename());
  EXPECT_EQ(hub::Weights(folder).get("model.norm.weight").shape(), Shape{8});

  const auto with_place = [](const nlohmann::json& place, const char* name = "model.norm.weight") {
    const fs::path copy = fresh_copy(hub_reference("llama"));
    patch_json(copy / "model.safetensors.index.json", nlohmann::json{{"weight_map", {{name, place}}}}.dump());
    hub::Weights(copy).numel();
  };
  const std::string first =
      nlohmann::json::parse(read_file(folder / "model.safetensors.index.json"))["weight_map"].front();
  for (const std::string& place :
       {"../snapshot/" + first, (folder / first).string(), std::string("model.bin")})
    EXPECT_TRUE(throws([&] { with_place(place); }, {"index.json", "of its own folder"}));
  EXPECT_TRUE(throws([&] { with_place("gone.safetensors"); }, {"gone.safetensors", "No such file"}));
  EXPECT_TRUE(throws([&] { with_place(first, "other"); }, {"other", "does not have it"}));
  EXPECT_TRUE(throws([&] { with_place(nullptr); }, {"does not list \"model.norm.weight\""}));
}

TEST(HubWeights, APickleIsRefusedWithTheWayToConvertIt) {
  write_file(fs::path(shared_folder()) / "pytorch_model.bin", "PK");
  EXPECT_TRUE(
      throws([] { hub::Weights(shared_folder()).numel(); }, {"pytorch_model.bin", "save_pretrained"}));
}

}  // namespace
}  // namespace lockstep::test
