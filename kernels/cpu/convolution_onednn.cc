// Each thread convolves its share of the batch with one of oneDNN's primitives.

#include <algorithm>
#include <cstring>
#include <vector>

#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/convolution_onednn.h>
#include <lockstep/kernels/cpu/onednn/convolution.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/transpose.h>

namespace lockstep::kernels::cpu {
namespace {

/// Adds up the threads' weight gradients, in a fixed order.
void sum_weight_gradients(const Convolution& call, float* partial, int64_t parts, int64_t size) {
  constexpr int64_t kPiece = 2048;
  parallel_for(ceil_div(size, kPiece), parts * kPiece, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * kPiece; at < end * kPiece; at += kPiece) {
      float* sums = partial + at;
      const int64_t count = std::min(kPiece, size - at);
      for (int64_t part = 1; part < parts; ++part)
        std::transform(sums, sums + count, sums + part * size, sums, std::plus<>());
      store_tile(advance(call.w, call.dtype, at), call.dtype, {.columns = count}, sums);
    }
  });
}

/// A weight gradient that `is_mostly_weights`, with channels last, as matrix products with its few patches.
void multiply_by_patches(const Convolution& call) {
  constexpr int64_t kMostPixels = 2048;
  const ConvGeometry& g = call.geometry;
  const int64_t pixels = g.batch * g.out_pixels();
  const int64_t pixel_bytes = g.in_channels * element_size(call.dtype);
  const Buffer patches(runtime(), std::min(pixels, kMostPixels) * g.taps() * pixel_bytes);
  const Buffer sums(runtime(), g.out_channels * g.patch() * sizeof(float));
  for (int64_t first = 0; first < pixels; first += kMostPixels) {
    const int64_t count = std::min(kMostPixels, pixels - first);
    parallel_for(count * g.taps(), g.in_channels, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t pixel = first + i / g.taps();
        const int64_t h =
            g.rows.source(pixel / g.columns.output % g.rows.output, i % g.taps() / g.columns.size);
        const int64_t w = g.columns.source(pixel % g.columns.output, i % g.columns.size);
        char* to = patches.data<char>() + i * pixel_bytes;
        if (h < 0 || w < 0) {
          std::memset(to, 0, pixel_bytes);
        } else {
          std::memcpy(
              to, advance(call.x, call.dtype, g.x_offset(pixel / g.out_pixels(), 0, h * g.columns.input + w)),
              pixel_bytes);
        }
      }
    });
    Gemm{.dtype = call.dtype,
         .m = g.out_channels,
         .n = g.patch(),
         .k = count,
         .a = {advance(call.y, call.dtype, first * g.out_channels), g.out_channels, true},
         .b = {patches.data(), g.patch()},
         .out = sums.data(),
         .accumulate = first > 0,
         .wide_out = true}
        .on_cpu();
  }
  parallel_for(g.out_channels, g.patch(), [&](int64_t begin, int64_t end) {
    std::vector<float> filter(g.patch());
    for (int64_t at = begin * g.patch(); at < end * g.patch(); at += g.patch()) {
      transpose(filter.data(), g.taps(), sums.data<float>() + at, g.in_channels, g.taps(), g.in_channels);
      store_tile(advance(call.w, call.dtype, at), call.dtype, {.columns = g.patch()}, filter.data());
    }
  });
}

}  // namespace

bool try_convolve_with_onednn(const Convolution& call) {
  using namespace onednn;
  if (call.dtype != DType::F32 && call.dtype != DType::BF16) return false;
  const bool wanted = use() == Use::Always || (use() == Use::WhereItWins && wins(call, Machine::current()));
  const ConvGeometry& g = call.geometry;
  const int64_t x_image = g.in_channels * g.in_pixels();
  const int64_t y_image = g.out_channels * g.out_pixels();
  const int64_t w_size = g.out_channels * g.patch();
  // Its kernels count bytes in 32 bits.
  const bool fits = std::max({g.batch * x_image, g.batch * y_image, w_size}) < INT32_MAX / 4;
  if (!wanted || !fits || library() == nullptr) return false;
  if (g.channels_last && is_mostly_weights(call)) {
    multiply_by_patches(call);
    return true;
  }

  const int64_t parts = std::min<int64_t>(g.batch, get_num_threads());
  const ConvPlan smaller(call, g.batch / parts);
  const ConvPlan larger(call, ceil_div(g.batch, parts));
  if (!smaller.exists() || !larger.exists()) return false;
  const bool sums = call.result == Convolution::Result::W;
  const Buffer partial(runtime(), sums ? parts * w_size * sizeof(float) : 0);
  parallel_for(parts, kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t first = g.batch * part / parts;
      const int64_t images = g.batch * (part + 1) / parts - first;
      (images == g.batch / parts ? smaller : larger)
          .run({advance(call.x, call.dtype, first * x_image),
                sums ? partial.data<float>() + part * w_size : call.w,
                advance(call.y, call.dtype, first * y_image)});
    }
  });
  if (sums) sum_weight_gradients(call, partial.data<float>(), parts, w_size);
  return true;
}

}  // namespace lockstep::kernels::cpu
