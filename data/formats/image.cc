#include <algorithm>
#include <cmath>

#include <strings.h>

// Static, so that a program with its own copy of stb still links.
#define STB_IMAGE_WRITE_STATIC
#define STB_IMAGE_WRITE_IMPLEMENTATION
#define STBI_WRITE_NO_STDIO
#include <stb_image_write.h>

#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/io/atomic_file.h>
#include <lockstep/data/formats/image.h>
#include <lockstep/data/image.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::data {
namespace {

// stb counts bytes in an int, and doubles its buffers as they grow.
constexpr int64_t kMaxImageBytes = int64_t{1} << 28;
constexpr int64_t kMaxRowBytes = int64_t{1} << 23;
constexpr int64_t kMaxPadding = int64_t{1} << 20;

void check_arguments(const char* op, const Tensor& images, const GridOptions& options) {
  if (images.dim() < 2 || images.dim() > 4 || images.numel() == 0) {
    detail::fail(op, ": expected non-empty images as [N, C, H, W], [C, H, W] or [H, W], not ",
                 images.shape());
  }
  if (options.nrow < 1) detail::fail(op, ": nrow must be at least 1, not ", options.nrow);
  if (options.padding < 0 || options.padding > kMaxPadding) {
    detail::fail(op, ": padding must be from 0 to ", kMaxPadding, ", not ", options.padding);
  }
  if (!options.value_range) return;
  if (!options.normalize) detail::fail(op, ": value_range has no effect without `.normalize = true`");
  const auto [low, high] = *options.value_range;
  if (!std::isfinite(high - low) || low >= high) {
    detail::fail(op, ": value_range must be finite and rising, not [", low, ", ", high, "]");
  }
}

Tensor normalized(const Tensor& batch, const GridOptions& options) {
  if (options.value_range) {
    const auto [low, high] = *options.value_range;
    return (clamp(batch, low, high) - low) / (high - low);
  }
  const Dims dims = options.scale_each ? Dims{1, 2, 3} : Dims{0, 1, 2, 3};
  const Tensor low = batch.amin(dims, true);
  return (batch - low) / clamp(batch.amax(dims, true) - low, 1e-5);
}

Tensor tile(const char* op, const Tensor& images, const GridOptions& options) {
  check_arguments(op, images, options);
  Tensor batch = images.detach();
  while (batch.dim() < 4) batch = batch.unsqueeze(0);
  if (options.normalize) batch = normalized(batch.to(DType::F32), options);
  if (batch.size(1) == 1) batch = batch.expand({-1, 3, -1, -1});
  const int64_t count = batch.size(0);
  if (count == 1) return batch[0].clone();

  const int64_t columns = std::min(options.nrow, count);
  const int64_t rows = (count + columns - 1) / columns;
  const int64_t padding = options.padding;
  const int64_t height = batch.size(2) + padding;
  const int64_t width = batch.size(3) + padding;
  Tensor grid = full({batch.size(1), rows * height + padding, columns * width + padding}, options.pad_value,
                     {.dtype = batch.dtype(), .device = batch.device()});
  for (int64_t i = 0; i < count; ++i) {
    const int64_t top = i / columns * height;
    const int64_t left = i % columns * width;
    grid.slice(1, top + padding, top + height).slice(2, left + padding, left + width).copy_(batch[i]);
  }
  return grid;
}

/// Row by row, with each pixel's channels together.
std::vector<uint8_t> to_pixels(const Tensor& image) {
  const Tensor interleaved = image.permute({1, 2, 0});
  if (image.dtype() == DType::U8) return interleaved.to_vector<uint8_t>();
  const std::vector<float> values = interleaved.to_vector<float>();
  std::vector<uint8_t> pixels(values.size());
  std::ranges::transform(values, pixels.begin(), [](float value) {
    return static_cast<uint8_t>(value > 0 ? std::lround(std::min(value, 1.0F) * 255) : 0);
  });
  return pixels;
}

}  // namespace

Tensor make_grid(const Tensor& images, const GridOptions& options) {
  return tile("make_grid", images, options);
}

void save_image(const Tensor& images, const std::filesystem::path& path, const GridOptions& options) {
  if (strcasecmp(path.extension().c_str(), ".png") != 0) {
    detail::fail("save_image: cannot write '", path.string(), "': only PNG is written; end the name in .png");
  }
  detail::write_atomically("save_image", path, detail::encode_png("save_image", images, options).bytes);
}

}  // namespace lockstep::data

namespace lockstep::detail {

Png encode_png(const char* op, const Tensor& images, const data::GridOptions& options) {
  const Tensor image = data::tile(op, images, options);
  if (image.size(0) != 3 && image.size(0) != 4) {
    fail(op, ": images of shape ", images.shape(), " have ", image.size(0),
         " channels, not 1, 3 or 4; a batch of grey images is [N, 1, H, W]");
  }
  if (image.numel() > data::kMaxImageBytes || image.size(0) * image.size(2) > data::kMaxRowBytes) {
    fail(op, ": a picture of shape ", image.shape(), " is too large; the limits are ", data::kMaxImageBytes,
         " values, and ", data::kMaxRowBytes, " in a row");
  }

  Png png{.channels = static_cast<int>(image.size(0)),
          .height = static_cast<int>(image.size(1)),
          .width = static_cast<int>(image.size(2))};
  const std::vector<uint8_t> pixels = data::to_pixels(image);
  int size = 0;
  const std::unique_ptr<uint8_t, void (*)(void*)> bytes(
      stbi_write_png_to_mem(pixels.data(), 0, png.width, png.height, png.channels, &size), std::free);
  if (bytes == nullptr) fail(op, ": out of memory while compressing a picture of shape ", image.shape());
  png.bytes.assign(bytes.get(), bytes.get() + size);
  return png;
}

}  // namespace lockstep::detail
