#include <zlib.h>

#include "data/file_test.h"

namespace lockstep::test {
namespace {

std::string idx(uint8_t type, const std::vector<uint32_t>& sizes, const std::string& payload) {
  std::string content = bytes({0, 0, type, static_cast<uint8_t>(sizes.size())});
  for (uint32_t size : sizes) {
    for (int shift : {24, 16, 8, 0}) content += static_cast<char>(size >> shift);
  }
  return content + payload;
}

class Idx : public FileTest {
 protected:
  /// It has no extension: the content alone says whether it is gzipped.
  std::filesystem::path path() const { return folder / "images"; }

  std::string gzip(const std::string& content) const {
    gzFile file = gzopen(path().c_str(), "wb");
    gzwrite(file, content.data(), static_cast<unsigned>(content.size()));
    gzclose(file);
    return read_file(path());
  }

  Tensor read(const std::string& content) const {
    write_file(path(), content);
    return data::read_idx(path());
  }

  Verdict refuses(const std::string& content, const std::string& reason) const {
    return throws([&] { read(content); }, {"^read_idx", path(), reason});
  }

  const std::string images = idx(0x08, {2, 1, 3}, bytes({0, 1, 2, 3, 4, 255}));
};

TEST_F(Idx, ReadsPlainAndGzippedFilesAlike) {
  for (const std::string& content :
       {images, gzip(images), gzip(images.substr(0, 7)) + gzip(images.substr(7))}) {
    const Tensor x = read(content);
    EXPECT_EQ(x.dtype(), U8);
    EXPECT_EQ(x.shape(), Shape({2, 1, 3}));
    EXPECT_TRUE(equals(x, {0, 1, 2, 3, 4, 255}));
  }
}

TEST_F(Idx, ReadsEveryElementTypeAsBigEndian) {
  const std::tuple<uint8_t, std::string, DType, Values> cases[] = {
      {0x09, bytes({0x80, 0x7F}), I32, {-128, 127}},
      {0x0B, bytes({1, 2, 0xFF, 0xFE}), I32, {258, -2}},
      {0x0C, bytes({0, 1, 0, 2, 0xFF, 0xFF, 0xFF, 0xFD}), I32, {65538, -3}},
      {0x0D, bytes({0x3F, 0xC0, 0, 0, 0xC0, 0, 0, 0}), F32, {1.5, -2}},
      {0x0E, bytes({0x3F, 0xF8, 0, 0, 0, 0, 0, 0, 0xC0, 0, 0, 0, 0, 0, 0, 0}), F64, {1.5, -2}}};
  for (const auto& [type, payload, dtype, expected] : cases) {
    const Tensor x = read(idx(type, {2}, payload));
    EXPECT_EQ(x.dtype(), dtype);
    EXPECT_TRUE(equals(x, expected));
  }
}

TEST_F(Idx, ReadsScalarsAndEmptyArrays) {
  EXPECT_EQ(read(idx(0x08, {}, "a")).dim(), 0);
  EXPECT_EQ(read(idx(0x08, {}, "a")).item(), 'a');
  EXPECT_EQ(read(gzip(idx(0x0B, {0, 28}, ""))).shape(), Shape({0, 28}));
}

TEST_F(Idx, ReadsFilesLargerThanItsBuffers) {
  std::vector<uint8_t> expected(300001);
  uint32_t state = 1;
  // Noise, which gzip cannot shrink, and then zeros, which it shrinks to nearly nothing.
  for (size_t i = 0; i < expected.size() / 2; ++i) {
    state = state * 1664525 + 1013904223;
    expected[i] = static_cast<uint8_t>(state >> 24);
  }
  const std::string content = idx(0x08, {300001}, {expected.begin(), expected.end()});
  EXPECT_EQ(read(content).to_vector<uint8_t>(), expected);
  EXPECT_EQ(read(gzip(content)).to_vector<uint8_t>(), expected);
}

TEST_F(Idx, NamesAMissingFileAndADirectory) {
  EXPECT_TRUE(throws([&] { data::read_idx(path()); }, {path(), "No such file"}));
  EXPECT_TRUE(throws([&] { data::read_idx(folder); }, {folder, "directory"}));
}

TEST_F(Idx, RefusesEveryTruncation) {
  for (const std::string& whole : {images, gzip(images)}) {
    for (size_t size = 0; size < whole.size(); ++size)
      EXPECT_TRUE(refuses(whole.substr(0, size), "truncated"));
  }
}

TEST_F(Idx, RefusesAWrongChecksum) {
  std::string content = gzip(images);
  ++content[content.size() - 8];
  EXPECT_TRUE(refuses(content, "corrupt"));
}

TEST_F(Idx, RefusesTrailingBytes) {
  EXPECT_TRUE(refuses(images + "x", "trailing"));
  EXPECT_TRUE(refuses(gzip(images + "x"), "trailing"));
  EXPECT_TRUE(refuses(gzip(images) + "x", "trailing"));
}

TEST_F(Idx, RefusesOtherFormats) {
  EXPECT_TRUE(refuses("<html>Not found</html>", "not an IDX file"));
  EXPECT_TRUE(refuses(gzip("<html>Not found</html>"), "not an IDX file"));
  EXPECT_TRUE(refuses(idx(0x0A, {1}, "a"), "not an IDX file"));
  EXPECT_TRUE(refuses(idx(0x08, std::vector<uint32_t>(9, 1), "a"), "9 dimensions"));
}

TEST_F(Idx, RefusesAHugeClaimWithoutAllocatingIt) {
  const std::string huge = idx(0x08, {1U << 17, 1U << 17}, "a");
  EXPECT_TRUE(refuses(huge, "truncated"));
  EXPECT_TRUE(refuses(gzip(huge), "truncated"));
  EXPECT_TRUE(refuses(idx(0x08, {1U << 25, 1U << 25}, "a"), "the limit is 17179869184"));
  EXPECT_TRUE(refuses(idx(0x08, {UINT32_MAX, UINT32_MAX, UINT32_MAX}, "a"), "overflows"));
}

TEST_F(Idx, RefusesASmallFileThatInflatesToAHugeOne) {
  const std::string mebibyte = gzip(std::string(1 << 20, '\0'));
  std::string bomb = gzip(idx(0x08, {1024, 1 << 20}, ""));
  for (int i = 0; i < 1024; ++i) bomb += mebibyte;
  EXPECT_TRUE(refuses(bomb, "would inflate to 1073741824"));
  EXPECT_EQ(read(gzip(idx(0x08, {1 << 20}, "")) + mebibyte).numel(), 1 << 20);
}

}  // namespace
}  // namespace lockstep::test
