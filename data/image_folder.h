#pragma once

#include <array>
#include <filesystem>
#include <functional>

#include <lockstep/data/dataset.h>

namespace lockstep::data {

/// Decodes a JPEG or PNG, whatever its name, to u8 [3, height, width] in RGB, as Pillow's `convert("RGB")`
/// does: grey and CMYK are converted, and transparency and EXIF orientation are ignored. Of 16 bits it keeps
/// the upper 8. A file that is damaged, or has over 256 MiB or 100 million pixels, is an error that names it.
/// It needs libjpeg and libpng (docs/install.md).
Tensor read_image(const std::filesystem::path& path);

enum class InterpolationMode { Bilinear, Bicubic };

/// From `read_image`'s result to a model's input, f32 [3, size, size], as timm's `create_transform` does it.
/// Resizing is antialiased.
struct ImageTransform {
  int64_t size = 224;
  /// Crops a random part and flips it at random. Otherwise it scales the shorter side to `size / crop_pct`,
  /// and crops the centre.
  bool is_training = false;
  double crop_pct = 0.875;
  InterpolationMode interpolation = InterpolationMode::Bilinear;
  /// Of each channel, for values from 0 to 1. The defaults are ImageNet's.
  std::array<double, 3> mean = {0.485, 0.456, 0.406};
  std::array<double, 3> std = {0.229, 0.224, 0.225};
  /// The bounds of a random part's share of the area, and of its width over its height.
  std::array<double, 2> scale = {0.08, 1};
  std::array<double, 2> ratio = {3.0 / 4, 4.0 / 3};
  /// The probability of a flip from left to right.
  double hflip = 0.5;

  /// It draws from the thread's generator, so under a loader it repeats exactly on resuming.
  Tensor operator()(const Tensor& image) const;
};

/// A folder with a subfolder for each class. A sample is {transform(read_image(file)), class}. It has the
/// files named *.jpg, *.jpeg or *.png, in any letter case and at any depth, in sorted order. Other files,
/// names that start with a dot, and subfolders without images are passed over.
class ImageFolder : public Dataset {
 public:
  explicit ImageFolder(const std::filesystem::path& root,
                       std::function<Tensor(const Tensor&)> transform = {});

  int64_t size() const override { return std::ssize(samples_); }
  Sample get(int64_t index) const override;
  /// The subfolders' names, sorted.
  const std::vector<std::string>& classes() const { return classes_; }
  /// Each file with its class.
  const std::vector<std::pair<std::string, int64_t>>& samples() const { return samples_; }

 private:
  std::function<Tensor(const Tensor&)> transform_;
  std::vector<std::string> classes_;
  std::vector<std::pair<std::string, int64_t>> samples_;
};

}  // namespace lockstep::data
