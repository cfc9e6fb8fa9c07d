// Crop, resize, flip and normalisation in two passes over the pixels: along the rows, and then along the
// columns. Each rounds to bytes, as Pillow does, since that is what published models have seen.

#include <algorithm>
#include <cmath>

#include <lockstep/core/random.h>
#include <lockstep/data/image_folder.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::data {
namespace {

using detail::fail;

/// Along one side: the pixels from `first` to `first + length` are scaled to `scaled`, of which those from
/// `skipped` on are kept.
struct Side {
  int64_t first;
  int64_t length;
  int64_t scaled;
  int64_t skipped = 0;
};

/// The weights of the pixels from `first` on in one pixel of the result.
struct Blend {
  int64_t first;
  std::vector<float> weights;
};

double filter_weight(InterpolationMode mode, double distance) {
  const double x = std::abs(distance);
  if (mode == InterpolationMode::Bilinear) return std::max(1 - x, 0.0);
  // Keys' cubic, with a = -1/2.
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

std::vector<Blend> blends_of(const Side& side, int64_t size, InterpolationMode mode) {
  const double step = static_cast<double>(side.length) / side.scaled;
  // Shrinking widens the filter, which is the antialiasing.
  const double width = std::max(step, 1.0);
  const double reach = width * (mode == InterpolationMode::Bilinear ? 1 : 2);
  std::vector<Blend> blends;
  for (int64_t i = side.skipped; i < side.skipped + size; ++i) {
    const double centre = (i + 0.5) * step;
    const int64_t begin = std::max<int64_t>(std::llround(centre - reach), 0);
    const int64_t end = std::min<int64_t>(std::llround(centre + reach), side.length);
    Blend& blend = blends.emplace_back(Blend{side.first + begin, {}});
    double total = 0;
    for (int64_t j = begin; j < end; ++j)
      total += blend.weights.emplace_back(filter_weight(mode, (j + 0.5 - centre) / width));
    for (float& weight : blend.weights) weight = static_cast<float>(weight / total);
  }
  return blends;
}

/// `line` is pixel 0, and neighbours are `stride` bytes apart.
uint8_t blended(const Blend& blend, const uint8_t* line, int64_t stride, int64_t origin = 0) {
  float sum = 0.5;
  for (int64_t j = 0; j < std::ssize(blend.weights); ++j)
    sum += blend.weights[j] * static_cast<float>(line[(blend.first - origin + j) * stride]);
  return static_cast<uint8_t>(std::clamp(sum, 0.0F, 255.0F));
}

/// Python's, which takes a half to the even number.
int64_t rounded(double x) { return std::llrint(x); }

/// Rows and columns.
std::array<Side, 2> central_part(const ImageTransform& t, int64_t height, int64_t width) {
  const auto shorter = static_cast<int64_t>(t.size / t.crop_pct);
  const auto side = [&](int64_t length) {
    const int64_t scaled = shorter * length / std::min(height, width);
    return Side{0, length, scaled, rounded((scaled - t.size) / 2.0)};
  };
  return {side(height), side(width)};
}

/// As torchvision's RandomResizedCrop: ten tries for a part that fits, and then the largest central one.
std::array<Side, 2> random_part(const ImageTransform& t, int64_t height, int64_t width) {
  for (int attempt = 0; attempt < 10; ++attempt) {
    const std::vector<double> u = rand(4, {.dtype = DType::F64}).to_vector<double>();
    const double area = std::lerp(t.scale[0], t.scale[1], u[0]) * height * width;
    const double aspect = t.ratio[0] * std::pow(t.ratio[1] / t.ratio[0], u[1]);
    const int64_t rows = rounded(std::sqrt(area / aspect));
    const int64_t columns = rounded(std::sqrt(area * aspect));
    if (rows < 1 || rows > height || columns < 1 || columns > width) continue;
    return {Side{static_cast<int64_t>(u[2] * (height - rows + 1)), rows, t.size},
            Side{static_cast<int64_t>(u[3] * (width - columns + 1)), columns, t.size}};
  }
  const int64_t rows = std::clamp<int64_t>(rounded(width / t.ratio[0]), 1, height);
  const int64_t columns = std::clamp<int64_t>(rounded(height * t.ratio[1]), 1, width);
  return {Side{(height - rows) / 2, rows, t.size}, Side{(width - columns) / 2, columns, t.size}};
}

void check_transform(const ImageTransform& t, const Tensor& image) {
  if (image.dtype() != DType::U8 || image.dim() != 3 || image.size(0) != 3 || image.numel() == 0 ||
      !image.device().is_cpu())
    fail("ImageTransform: the image must be u8 [3, height, width] on the CPU, got ", image.dtype(), ' ',
         image.shape(), " on ", image.device());
  const auto is_range = [](const std::array<double, 2>& r) {
    return r[0] >= 1e-6 && r[0] <= r[1] && r[1] <= 1e6;
  };
  if (t.size < 1 || t.size > 16384) fail("ImageTransform: size must be from 1 to 16384, got ", t.size);
  if (!(t.crop_pct >= 0.01 && t.crop_pct <= 1))
    fail("ImageTransform: crop_pct must be from 0.01 to 1, got ", t.crop_pct);
  if (!(t.hflip >= 0 && t.hflip <= 1)) fail("ImageTransform: hflip must be from 0 to 1, got ", t.hflip);
  if (!is_range(t.scale) || !is_range(t.ratio))
    fail("ImageTransform: scale and ratio must each be two positive numbers, the smaller first");
  if (!std::ranges::all_of(t.std, [](double s) { return s > 0; }))
    fail("ImageTransform: each std must be positive");
}

}  // namespace

Tensor ImageTransform::operator()(const Tensor& image) const {
  check_transform(*this, image);
  const auto [rows, columns] =
      (is_training ? random_part : central_part)(*this, image.size(1), image.size(2));
  const std::vector<Blend> down = blends_of(rows, size, interpolation);
  std::vector<Blend> across = blends_of(columns, size, interpolation);
  if (is_training && rand({}).item() < hflip) std::ranges::reverse(across);

  const int64_t top = down.front().first;
  const int64_t bottom = down.back().first + std::ssize(down.back().weights);
  std::vector<uint8_t> narrowed((bottom - top) * size);
  Tensor result = empty({3, size, size});
  auto* out = result.data_ptr<float>();
  const auto* pixels = image.const_data_ptr<uint8_t>();
  const Shape& strides = image.strides();
  for (int channel = 0; channel < 3; ++channel) {
    uint8_t* next = narrowed.data();
    for (int64_t y = top; y < bottom; ++y) {
      for (const Blend& blend : across)
        *next++ = blended(blend, pixels + channel * strides[0] + y * strides[1], strides[2]);
    }
    for (const Blend& blend : down) {
      for (int64_t x = 0; x < size; ++x)
        *out++ = static_cast<float>((blended(blend, &narrowed[x], size, top) / 255.0 - mean[channel]) /
                                    std[channel]);
    }
  }
  return result;
}

}  // namespace lockstep::data
