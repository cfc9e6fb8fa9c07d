#include <set>

#include <zlib.h>

#include "data/file_test.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

const fs::path kImages = LOCKSTEP_TEST_DIR "/reference/hub/images";

class Images : public FileTest {
  void SetUp() override {
    FileTest::SetUp();
    if (!LOCKSTEP_WITH_IMAGE_DECODERS) GTEST_SKIP() << "this build has no libjpeg and libpng";
  }

 protected:
  Verdict is_refused(const std::string& content, const std::string& cause) const {
    write_file(folder / "bad.jpg", content);
    return throws([&] { data::read_image(folder / "bad.jpg"); }, {"bad.jpg", cause});
  }

  void add_image(const fs::path& name) const {
    create_directories((folder / name).parent_path());
    copy(kImages / "alpha.png", folder / name);
  }

  const StateDict pillow = load_safetensors(LOCKSTEP_TEST_DIR "/reference/hub/images.safetensors");
};

TEST_F(Images, EveryKindDecodesAsInPillow) {
  int kinds = 0;
  for (const auto& file : fs::directory_iterator(kImages)) {
    EXPECT_TRUE(identical(data::read_image(file), pillow.at(file.path().filename()))) << file;
    ++kinds;
  }
  EXPECT_EQ(kinds, 8);
}

TEST_F(Images, ADamagedOrOversizedOneIsNamed) {
  const std::string jpeg = read_file(kImages / "colour.jpg");
  std::string png = read_file(kImages / "alpha.png");
  EXPECT_TRUE(is_refused("", "empty"));
  EXPECT_TRUE(is_refused("<html>", "neither a JPEG nor a PNG"));
  EXPECT_TRUE(is_refused(jpeg.substr(0, jpeg.size() - 40), "damaged"));
  EXPECT_TRUE(is_refused(png.substr(0, png.size() - 40), "damaged"));
  EXPECT_TRUE(is_refused(std::string(png).replace(200, 1, 1, static_cast<char>(~png[200])), "damaged"));
  EXPECT_TRUE(is_refused(std::string(jpeg).replace(jpeg.find("\xFF\xC0") + 5, 4, "\xEA\x60\xEA\x60"),
                         "60000 x 60000"));
  png.replace(16, 8, bytes({0, 1, 0, 0, 0, 1, 0, 0}));
  const uint32_t sum = __builtin_bswap32(crc32(0, reinterpret_cast<const Bytef*>(&png[12]), 17));
  EXPECT_TRUE(is_refused(png.replace(29, 4, reinterpret_cast<const char*>(&sum), 4), "65536 x 65536"));
}

TEST_F(Images, ShrinkingAndEnlargingAreTimmsToWithinOneLevel) {
  const Tensor image = pillow.at("alpha.png");
  const data::ImageTransform smaller = {
      .size = 6, .crop_pct = 0.8, .interpolation = data::InterpolationMode::Bicubic};
  const data::ImageTransform larger = {.size = 15, .crop_pct = 0.8};
  for (const auto& [transform, name] : {std::pair{smaller, "bicubic"}, {larger, "bilinear"}})
    EXPECT_LT(abs(transform(image) - pillow.at(name)).amax().item(), 1.01 / 255 / 0.224) << name;
  EXPECT_TRUE(throws([&] { larger(image.to(F32)); }, {"u8 [3, height, width]"}));
  EXPECT_TRUE(throws([&] { data::ImageTransform{.crop_pct = 2}(image); }, {"crop_pct"}));
}

TEST_F(Images, ARandomCropHasItsShareOfTheAreaAndIsFlippedAsOftenAsAsked) {
  // Each pixel holds its own number, and a quarter of 8 x 8 is 4 x 4, so a crop is not scaled.
  const Tensor image = arange(64).view({1, 8, 8}).expand({3, 8, 8}).to(U8);
  const data::ImageTransform crop = {.size = 4,
                                     .is_training = true,
                                     .mean = {},
                                     .std = {1, 1, 1},
                                     .scale = {0.25, 0.25},
                                     .ratio = {1, 1},
                                     .hflip = 0.25};
  std::set<int64_t> corners;
  int flips = 0;
  for (int i = 0; i < 400; ++i) {
    Tensor part = round(crop(image)[0] * 255).to(I64);
    const bool is_flipped = (part[0][0] > part[0][1]).item<bool>();
    if (is_flipped) part = flip(part, 1);
    ASSERT_TRUE(identical(part - part[0][0], image[0].slice(0, 0, 4).slice(1, 0, 4).to(I64)));
    corners.insert(part[0][0].item<int64_t>());
    flips += is_flipped ? 1 : 0;
  }
  EXPECT_EQ(corners.size(), 25U);
  EXPECT_NEAR(flips, 100, 35);
}

TEST_F(Images, AFolderHasItsClassesInOrderAndPassesOverStrayFiles) {
  for (const char* name : {"dogs/b.PNG", "dogs/a/1.jpeg", "cats/1.JPG", "cats/._1.JPG", "cats/Thumbs.db",
                           "top.png", ".cache/1.png", "notes/a.txt"})
    add_image(name);
  const data::ImageFolder images(folder);
  EXPECT_EQ(images.classes(), (std::vector<std::string>{"cats", "dogs"}));
  ASSERT_EQ(images.size(), 3);
  EXPECT_EQ(images.samples()[1].first, folder / "dogs/a/1.jpeg");
  EXPECT_TRUE(identical(images.get(2)[0], pillow.at("alpha.png")));
  EXPECT_EQ(images.get(2)[1].item(), 1);

  EXPECT_TRUE(throws([&] { data::ImageFolder(folder / "cats").size(); }, {"cats", "no subfolder"}));
  create_directory_symlink(folder / "cats", folder / "cats/loop");
  EXPECT_TRUE(throws([&] { data::ImageFolder(folder).size(); }, {"circle"}));
}

TEST_F(Images, AugmentationRepeatsOnResumingWhateverTheWorkers) {
  for (const char* name : {"a/1.png", "a/2.png", "b/1.png"}) add_image(name);
  const data::ImageFolder images(folder, data::ImageTransform{.size = 5, .is_training = true});
  data::DataLoader unbroken(images, {.shuffle = true, .num_workers = 2});
  const Tensor first = unbroken.next()[0];
  data::DataLoader resumed(images, {.shuffle = true});
  resumed.load_state_dict(unbroken.state_dict());
  for (int i = 0; i < 5; ++i) {
    const Tensor next = unbroken.next()[0];
    EXPECT_TRUE(identical(resumed.next()[0], next));
    EXPECT_FALSE(identical(next, first));
  }
}

}  // namespace
}  // namespace lockstep::test
