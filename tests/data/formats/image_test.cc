#define STB_IMAGE_IMPLEMENTATION
#define STBI_ONLY_PNG
#include <stb/stb_image.h>

// A program's own stb writer, which must link beside the library's.
#define STB_IMAGE_WRITE_IMPLEMENTATION
#include <stb/stb_image_write.h>

#include "data/file_test.h"

namespace lockstep::test {
namespace {

TEST(MakeGrid, TilesImagesWithBordersAndRepeatsGreyThreeTimes) {
  const Tensor grid = data::make_grid(counting({3, 1, 1, 2}), {.nrow = 2, .padding = 1, .pad_value = 9});
  ASSERT_EQ(grid.shape(), Shape({3, 5, 7}));
  EXPECT_EQ(grid.device(), device());
  for (int channel = 0; channel < 3; ++channel) {
    EXPECT_TRUE(equals(grid[channel], {9, 9, 9, 9, 9, 9, 9,  //
                                       9, 0, 1, 9, 2, 3, 9,  //
                                       9, 9, 9, 9, 9, 9, 9,  //
                                       9, 4, 5, 9, 9, 9, 9,  //
                                       9, 9, 9, 9, 9, 9, 9}));
  }
}

TEST(MakeGrid, GivesASingleImageNoBorder) {
  for (const Shape& shape : {Shape{4, 5}, Shape{1, 4, 5}, Shape{3, 4, 5}, Shape{1, 3, 4, 5}}) {
    EXPECT_EQ(data::make_grid(counting(shape)).shape(), Shape({3, 4, 5}));
  }
}

TEST(MakeGrid, NormalisesOverTheBatchEachImageOrAGivenRange) {
  const Tensor x = leaf({0, 1, 2, 4}).view({2, 1, 1, 2});
  EXPECT_TRUE(near(data::make_grid(x, {.padding = 0, .normalize = true})[0], {0, 0.25, 0.5, 1}));
  EXPECT_TRUE(
      near(data::make_grid(x, {.padding = 0, .normalize = true, .scale_each = true})[0], {0, 1, 0, 1}));
  EXPECT_TRUE(near(data::make_grid(x, {.padding = 0, .normalize = true, .value_range = {{1, 3}}})[0],
                   {0, 0, 0.5, 1}));
  EXPECT_TRUE(equals(data::make_grid(vec({7, 7}).view({1, 2}), {.normalize = true})[0], {0, 0}));
}

TEST(MakeGrid, RefusesBadArguments) {
  const Tensor x = counting({2, 1, 2, 2});
  EXPECT_TRUE(throws([] { data::make_grid(counting({4})); }, {"^make_grid", "[4]"}));
  EXPECT_TRUE(throws([&] { data::make_grid(x.slice(0, 0, 0)); }, {"[0, 1, 2, 2]"}));
  EXPECT_TRUE(throws([&] { data::make_grid(x, {.nrow = 0}); }, {"nrow"}));
  EXPECT_TRUE(throws([&] { data::make_grid(x, {.padding = -1}); }, {"padding"}));
  EXPECT_TRUE(throws([&] { data::make_grid(x, {.value_range = {{0, 1}}}); }, {"normalize"}));
  EXPECT_TRUE(throws([&] { data::make_grid(x, {.normalize = true, .value_range = {{1, 1}}}); }, {"rising"}));
}

class SaveImage : public FileTest {
 protected:
  std::filesystem::path path() const { return folder / "grid.png"; }

  /// `shape` is height, width and channels.
  void expect_png(const Shape& shape, const std::vector<int>& pixels) const {
    int width = 0;
    int height = 0;
    int channels = 0;
    const std::unique_ptr<uint8_t, void (*)(void*)> decoded(
        stbi_load(path().c_str(), &width, &height, &channels, 0), stbi_image_free);
    ASSERT_NE(decoded, nullptr);
    ASSERT_EQ(Shape({height, width, channels}), shape);
    EXPECT_EQ(std::vector<int>(decoded.get(), decoded.get() + shape.numel()), pixels);
  }
};

TEST_F(SaveImage, InterleavesChannelsAndWritesBytesAsTheyAre) {
  data::save_image(counting({3, 2, 1}, U8), path());
  expect_png({2, 1, 3}, {0, 2, 4, 1, 3, 5});
  data::save_image(counting({4, 1, 2}, U8), path());
  expect_png({1, 2, 4}, {0, 2, 4, 6, 1, 3, 5, 7});
}

TEST_F(SaveImage, RoundsAndClampsFloats) {
  for (DType dtype : kFloatingTypes) {
    data::save_image(vec({-1, 0.25, 0.5, 2, kInf, kNan}, dtype).view({3, 1, 2}), path());
    expect_png({1, 2, 3}, {0, 128, 255, 64, 255, 0});
  }
}

TEST_F(SaveImage, WritesABatchAsAGrid) {
  data::save_image(vec({0, 1}).view({2, 1, 1, 1}), path(), {.nrow = 1, .padding = 0});
  expect_png({2, 1, 3}, {0, 0, 0, 255, 255, 255});
}

TEST_F(SaveImage, AFailureKeepsTheOldFileAndLeavesNoOther) {
  write_file(path(), "old");
  const Tensor image = counting({3, 4, 4});
  EXPECT_TRUE(throws(
      [&] {
        const FullDisk full(10);
        data::save_image(image, path());
      },
      {"^save_image", path()}));
  EXPECT_TRUE(throws([&] { data::save_image(counting({2, 4, 4}), path()); }, {"2 channels"}));
  EXPECT_TRUE(throws([&] { data::save_image(image, folder / "grid.jpg"); }, {"grid.jpg", "PNG"}));
  EXPECT_TRUE(throws([&] { data::save_image(image, folder / "no" / "grid.png"); }, {"no/grid.png"}));
  EXPECT_EQ(read_file(path()), "old");
  EXPECT_EQ(file_count(), 1);
}

}  // namespace
}  // namespace lockstep::test
