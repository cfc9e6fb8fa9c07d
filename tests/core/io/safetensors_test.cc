#include <cstring>

#include <nlohmann/json.hpp>

#include "data/file_test.h"

namespace lockstep::test {
namespace {

using Json = nlohmann::json;

std::string size_field(uint64_t size) { return {reinterpret_cast<const char*>(&size), sizeof size}; }

std::string file_of(const std::string& header, const std::string& payload = "") {
  return size_field(header.size()) + header + payload;
}

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets +
         '}';
}

std::string one_tensor(const std::string& dtype, const std::string& shape, const std::string& offsets,
                       const std::string& payload = "") {
  return file_of('{' + entry("w", dtype, shape, offsets) + '}', payload);
}

class Safetensors : public FileTest {
 protected:
  std::filesystem::path path() const { return folder / "model.safetensors"; }

  StateDict load(const std::string& content) const {
    write_file(path(), content);
    return load_safetensors(path(), device());
  }

  Verdict refuses(const std::string& content, const std::string& reason) const {
    return throws([&] { load(content); }, {"^load_safetensors", path(), reason});
  }

  /// The header and the data of the saved file.
  std::pair<std::string, std::string> saved() const {
    const std::string content = read_file(path());
    uint64_t size = 0;
    std::memcpy(&size, content.data(), sizeof size);
    return {content.substr(8, size), content.substr(8 + size)};
  }
};

TEST_F(Safetensors, ReadsEveryDTypeFromItsBytes) {
  const std::tuple<const char*, DType, std::string, double> cases[] = {
      {"BOOL", Bool, bytes({1}), 1},
      {"U8", U8, bytes({200}), 200},
      {"I32", I32, bytes({0xFE, 0xFF, 0xFF, 0xFF}), -2},
      {"I64", I64, bytes({0, 0, 0, 0, 1, 0, 0, 0}), 4294967296},
      {"F16", F16, bytes({0, 0x3E}), 1.5},
      {"BF16", BF16, bytes({0xC0, 0x3F}), 1.5},
      {"F32", F32, bytes({0, 0, 0xC0, 0x3F}), 1.5},
      {"F64", F64, bytes({0, 0, 0, 0, 0, 0, 0xF8, 0x3F}), 1.5}};
  for (const auto& [name, dtype, payload, value] : cases) {
    const Tensor w =
        load(one_tensor(name, "[]", "[0," + std::to_string(payload.size()) + "]", payload)).at("w");
    EXPECT_EQ(w.dtype(), dtype);
    EXPECT_EQ(w.dim(), 0);
    EXPECT_EQ(w.device(), device());
    EXPECT_EQ(w.item(), value) << name;
  }
}

TEST_F(Safetensors, FollowsOffsetsRatherThanTheOrderOfNames) {
  const StateDict state =
      load(file_of(R"({"__metadata__":{"k":"v"},)" + entry("a", "U8", "[1]", "[2,3]") + ',' +
                       entry("b", "U8", "[2]", "[0,2]") + ',' + entry("c", "F32", "[3,0]", "[0,0]") + "}  ",
                   bytes({7, 8, 9})));
  ASSERT_EQ(state.size(), 3U);
  EXPECT_TRUE(equals(state.at("a"), {9}));
  EXPECT_TRUE(equals(state.at("b"), {7, 8}));
  EXPECT_EQ(state.at("c").shape(), Shape({3, 0}));
}

TEST_F(Safetensors, WritesAnAlignedHeaderAndTheWidestElementsFirst) {
  save_safetensors({{"a", vec({1, 2, 3}, U8)}, {"b", vec({1.5})}}, path(), {{"step", "7"}});
  const auto [header, payload] = saved();
  EXPECT_EQ(header.size() % 8, 0U);
  EXPECT_EQ(Json::parse(header),
            Json::parse(R"({"__metadata__":{"format":"pt","step":"7"},)" + entry("a", "U8", "[3]", "[4,7]") +
                        ',' + entry("b", "F32", "[1]", "[0,4]") + '}'));
  EXPECT_EQ(payload, bytes({0, 0, 0xC0, 0x3F, 1, 2, 3}));
}

TEST_F(Safetensors, KeepsAFormatThatIsGiven) {
  save_safetensors({}, path(), {{"format", "np"}});
  EXPECT_EQ(Json::parse(saved().first), Json::parse(R"({"__metadata__":{"format":"np"}})"));
  EXPECT_TRUE(load_safetensors(path()).empty());
}

TEST_F(Safetensors, RoundTripsEveryDTypeAndLayout) {
  for (DType dtype : kAllTypes) {
    const Tensor x = counting({3, 5}, dtype);
    const StateDict state = {{"plain", x},
                             {"scalar", x[1][2]},
                             {"empty", x.slice(1, 0, 0)},
                             {"offset", x.slice(0, 1)},
                             {"transposed", x.transpose(0, 1)},
                             {"expanded", x[0].expand({2, 5})},
                             {"quote \" and é", x}};
    save_safetensors(state, path());
    EXPECT_TRUE(identical(load_safetensors(path(), device()), state)) << dtype;
  }
}

TEST_F(Safetensors, SavesATensorThatRequiresAGradient) {
  save_safetensors({{"w", leaf({1, 2})}}, path());
  const Tensor w = load_safetensors(path()).at("w");
  EXPECT_TRUE(equals(w, {1, 2}));
  EXPECT_FALSE(w.requires_grad());
}

TEST_F(Safetensors, AFailedSaveKeepsTheOldFileAndLeavesNoOther) {
  write_file(path(), "old");
  const StateDict large = {{"w", counting({1000})}};
  EXPECT_TRUE(throws(
      [&] {
        const FullDisk full(1000);
        save_safetensors(large, path());
      },
      {"^save_safetensors", path()}));
  EXPECT_TRUE(throws([&] { save_safetensors({{"w", Tensor()}}, path()); }, {"'w' is undefined"}));
  EXPECT_TRUE(throws([&] { save_safetensors({{"__metadata__", vec({1})}}, path()); }, {"reserved"}));
  EXPECT_TRUE(throws([&] { save_safetensors({{"\xFF", vec({1})}}, path()); }, {"UTF-8"}));
  EXPECT_EQ(read_file(path()), "old");
  EXPECT_EQ(file_count(), 1);
}

TEST_F(Safetensors, SavingAgainKeepsALinkAndPrivatePermissions) {
  using std::filesystem::perms;
  write_file(path(), "old");
  permissions(path(), perms::owner_read | perms::owner_write);
  create_symlink(path().filename(), folder / "latest");
  save_safetensors({{"w", vec({4})}}, folder / "latest");
  EXPECT_TRUE(is_symlink(folder / "latest"));
  EXPECT_TRUE(equals(load_safetensors(path()).at("w"), {4}));
  EXPECT_EQ(status(path()).permissions(), perms::owner_read | perms::owner_write);
}

TEST_F(Safetensors, NamesAPathThatCannotBeUsed) {
  EXPECT_TRUE(
      throws([&] { save_safetensors({}, folder / "no" / "x"); }, {folder / "no" / "x", "No such file"}));
  EXPECT_TRUE(throws([&] { save_safetensors({}, folder); }, {folder, "not a regular file"}));
  EXPECT_TRUE(throws([&] { load_safetensors(path()); }, {path(), "No such file"}));
  EXPECT_TRUE(throws([&] { load_safetensors(folder); }, {folder, "directory"}));
}

TEST_F(Safetensors, RefusesEveryTruncation) {
  const std::string whole = one_tensor("U8", "[4]", "[0,4]", "abcd");
  for (size_t size = 0; size < whole.size(); ++size) EXPECT_TRUE(refuses(whole.substr(0, size), "truncated"));
}

TEST_F(Safetensors, RecognisesOtherFormats) {
  EXPECT_TRUE(refuses("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS"));
  EXPECT_TRUE(refuses(bytes({'P', 'K', 3, 4, 0, 0, 8, 8, 0, 0}), "zip"));
  EXPECT_TRUE(refuses(bytes({0x80, 2, 0x8A, 10, 0x6C, 0xFC, 0x9C, 0x46, 0xF9}), "pickle"));
  EXPECT_TRUE(refuses(size_field(UINT64_MAX) + "{}", "not a safetensors file"));
}

TEST_F(Safetensors, AcceptsAHeaderSizeThatStartsLikeAPickle) {
  std::string header = "{}";
  header.resize(0x280, ' ');
  EXPECT_TRUE(load(file_of(header)).empty());
}

TEST_F(Safetensors, RefusesAMalformedHeader) {
  const std::string w = entry("w", "U8", "[0]", "[0,0]");
  EXPECT_TRUE(refuses(file_of(""), "not valid JSON"));
  EXPECT_TRUE(refuses(file_of("{\"w\":"), "not valid JSON"));
  EXPECT_TRUE(refuses(file_of("[]"), "not a JSON object"));
  EXPECT_TRUE(refuses(file_of(std::string(100000, '[')), "nested too deeply"));
  EXPECT_TRUE(refuses(file_of('{' + w + ',' + w + '}'), "'w' twice"));
  EXPECT_TRUE(refuses(file_of(R"({"w":3})"), "no dtype"));
  EXPECT_TRUE(refuses(file_of(R"({"w":{"dtype":"U8"}})"), "shape"));
  EXPECT_TRUE(refuses(file_of(R"({"__metadata__":{"step":7}})"), "__metadata__"));
}

TEST_F(Safetensors, RefusesAMalformedTensor) {
  EXPECT_TRUE(refuses(one_tensor("F8_E4M3", "[1]", "[0,1]", "a"), "unsupported dtype F8_E4M3"));
  EXPECT_TRUE(refuses(one_tensor("U8", "[-1]", "[0,1]", "a"), "non-negative integers"));
  EXPECT_TRUE(refuses(one_tensor("U8", "[1.0]", "[0,1]", "a"), "non-negative integers"));
  EXPECT_TRUE(refuses(one_tensor("U8", "[1,1,1,1,1,1,1,1,1]", "[0,1]", "a"), "9 dimensions"));
  EXPECT_TRUE(refuses(one_tensor("U8", "[4294967296,4294967296]", "[0,0]"), "overflows"));
  EXPECT_TRUE(refuses(one_tensor("U8", "[0,18446744073709551615]", "[0,0]"), "overflows"));
  EXPECT_TRUE(refuses(one_tensor("U8", "[1]", "[1,0]", "a"), "data_offsets"));
  EXPECT_TRUE(refuses(one_tensor("U8", "[1]", "[0]", "a"), "data_offsets"));
  EXPECT_TRUE(refuses(one_tensor("F32", "[2]", "[0,4]", "abcd"), "needs 8 bytes"));
  EXPECT_TRUE(refuses(one_tensor("BOOL", "[2]", "[0,2]", bytes({1, 2})), "other than 0 and 1"));
}

TEST_F(Safetensors, EveryByteMustBelongToOneTensor) {
  const std::string a = entry("a", "U8", "[2]", "[0,2]");
  EXPECT_TRUE(refuses(file_of('{' + a + ',' + entry("b", "U8", "[2]", "[1,3]") + '}', "abc"), "overlaps"));
  EXPECT_TRUE(refuses(file_of('{' + a + ',' + entry("b", "U8", "[1]", "[3,4]") + '}', "abcd"), "gap"));
  EXPECT_TRUE(refuses(file_of('{' + a + '}', "abc"), "1 trailing"));
}

TEST_F(Safetensors, RefusesAHugeClaimWithoutAllocatingIt) {
  EXPECT_TRUE(refuses(one_tensor("U8", "[1000000000000000]", "[0,1000000000000000]", "a"), "truncated"));
}

}  // namespace
}  // namespace lockstep::test
