// Convolution as a product with the matrix of patches, which is never built: its elements are addressed
// in a padded copy of a few images, small enough for a thread's L2 cache.

#include <algorithm>
#include <cstring>
#include <vector>

#include <lockstep/kernels/calls/convolution.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/convolution_onednn.h>
#include <lockstep/kernels/cpu/depthwise.h>
#include <lockstep/kernels/cpu/indexed_product.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/transpose.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

constexpr int64_t kRoundPixels = 256;  // of output, from as many images as that takes
constexpr int64_t kMostPixels =
    288;  // in one product, so that they stay in the cache while the weights pass by

using Result = Convolution::Result;
using Offsets = std::vector<int64_t>;

struct Axis {
  int64_t count;
  int64_t stride;
};

/// The offset of each point of a grid, last axis fastest.
Offsets grid(std::initializer_list<Axis> axes) {
  Offsets offsets{0};
  for (const Axis& axis : axes) {
    Offsets finer;
    finer.reserve(offsets.size() * axis.count);
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < axis.count; ++i) finer.push_back(offset + i * axis.stride);
    }
    offsets = std::move(finer);
  }
  return offsets;
}

/// Where things are in the padded images of one round, in y and in the weights, for the first group.
/// The data gradient adds whole vectors into the padded images, so there channels always come last.
struct Layout {
  Layout(const ConvGeometry& geometry, Result result)
      : g(geometry),
        channels_last(g.channels_last || result == Result::X),
        images(std::clamp(kRoundPixels / g.out_pixels(), int64_t{1}, g.batch)),
        channels(g.in_channels / g.groups),
        filters(g.out_channels / g.groups),
        column(channels_last ? g.in_channels : 1),
        row(column * (g.columns.input + 2 * g.columns.padding)),
        channel(channels_last ? 1 : row * (g.rows.input + 2 * g.rows.padding)),
        image(row / column * (g.rows.input + 2 * g.rows.padding) * g.in_channels) {
    const Axis down{g.rows.size, g.rows.dilation * row};
    const Axis across{g.columns.size, g.columns.dilation * column};
    x_pixels = grid({{images, image},
                     {g.rows.output, g.rows.stride * row},
                     {g.columns.output, g.columns.stride * column}});
    x_patch = channels_last ? grid({down, across, {channels, 1}}) : grid({{channels, channel}, down, across});
    y_pixels = grid(
        {{images, g.out_channels * g.out_pixels()}, {g.out_pixels(), g.channels_last ? g.out_channels : 1}});
    y_channel = g.channels_last ? 1 : g.out_pixels();
    y_filters = grid({{filters, y_channel}});
    // The gradient's sums are [groups, channels, taps, filters], whatever the order of `x_patch`.
    const Axis by_tap{g.taps(), filters};
    const Axis by_channel{channels, g.taps() * filters};
    if (result == Result::W)
      sum_rows = channels_last ? grid({by_tap, by_channel}) : grid({by_channel, by_tap});
    sum_columns = grid({{filters, 1}});
  }

  /// Where row `h` of the first channel of image `n` starts, within the padding.
  int64_t row_start(int64_t n, int64_t h) const {
    return n * image + (g.rows.padding + h) * row + g.columns.padding * column;
  }

  ConvGeometry g;
  bool channels_last;                   ///< of the padded images
  int64_t images;                       ///< per round
  int64_t channels, filters;            ///< per group
  int64_t column, row, channel, image;  ///< strides of the padded images
  int64_t y_channel;
  Offsets x_pixels, x_patch, y_pixels, y_filters, sum_rows, sum_columns;
};

/// Copies one image into padded image `n`. `scratch` has room for it, unless it is channels-last or of type
/// T.
template <class T>
void pad(const Layout& l, const void* image, DType dtype, T* padded, int64_t n, T* scratch) {
  const ConvGeometry& g = l.g;
  const int64_t width = g.columns.input;
  if (g.channels_last) {
    const Tile row{.columns = width * g.in_channels};
    for (int64_t h = 0; h < g.rows.input; ++h)
      load_tile(padded + l.row_start(n, h), advance(image, dtype, h * row.columns), dtype, row);
    return;
  }
  constexpr int64_t kStep = 4;  // rows are often too short to repay a call of memcpy
  const T* dense = view_tile(scratch, image, dtype, {.columns = g.in_channels * g.in_pixels()});
  for (int64_t c = 0; c < g.in_channels; ++c) {
    T* to = padded + l.row_start(n, 0) + c * l.channel;
    for (int64_t h = 0; h < g.rows.input; ++h, dense += width, to += l.row) {
      if (width < kStep) std::copy_n(dense, width, to);
      for (int64_t i = 0; width >= kStep && i < width; i += kStep) {
        const int64_t at = std::min(i, width - kStep);
        std::memcpy(to + at, dense + at, kStep * sizeof(T));
      }
    }
  }
}

/// The other way, from padded images with their channels last.
template <class T>
void unpad(const Layout& l, void* image, DType dtype, const T* padded, int64_t n, T* scratch) {
  const ConvGeometry& g = l.g;
  const int64_t width = g.columns.input;
  T* dense = dtype == kComputeDType<T> ? static_cast<T*>(image) : scratch;
  for (int64_t h = 0; h < g.rows.input; ++h) {
    const T* row = padded + l.row_start(n, h);
    if (g.channels_last) {
      store_tile(advance(image, dtype, h * width * g.in_channels), dtype, {.columns = width * g.in_channels},
                 row);
    } else {
      transpose(dense + h * width, g.in_pixels(), row, l.column, width, g.in_channels);
    }
  }
  if (!g.channels_last && dense != image)
    store_tile(image, dtype, {.columns = g.in_channels * g.in_pixels()}, dense);
}

/// One round's products, between `padded` and `y`, which have `pixels` of output. `adds` is whether they add
/// to their result, which for a weight gradient is `sums`.
template <class T>
void multiply_round(Result result, const Layout& l, std::span<const Packed<T>> weights, T* padded, T* y,
                    T* sums, int64_t pixels, bool adds) {
  Packed<T> gradients;
  for (int64_t first = 0; first < pixels; first += kMostPixels) {
    const auto some = [&](const Offsets& all) {
      return std::span(all).subspan(first, std::min(kMostPixels, pixels - first));
    };
    for (int64_t group = 0; group < l.g.groups; ++group) {
      const Indexed<T> patches{padded + group * l.channels * l.channel, some(l.x_pixels), l.x_patch};
      const Indexed<T> outputs{y + group * l.filters * l.y_channel, some(l.y_pixels), l.y_filters};
      if (result == Result::Y) {
        weights[group].multiply(patches, outputs, adds);
      } else if (result == Result::X) {
        weights[group].multiply(outputs, patches, adds);
      } else {
        gradients.pack(outputs);
        gradients.multiply(patches.transposed(),
                           {sums + group * l.filters * l.g.patch(), l.sum_rows, l.sum_columns},
                           adds || first > 0);
      }
    }
  }
}

/// Computes one thread's share: the images from `first` up to `end`. A 16-bit array is converted a round at a
/// time.
template <class T>
void convolve_images(const Convolution& call, const Layout& l, std::span<const Packed<T>> weights, T* sums,
                     int64_t first, int64_t end) {
  const ConvGeometry& g = l.g;
  const Result result = call.result;
  const bool converts = call.dtype != kComputeDType<T>;
  const int64_t x_image = g.in_channels * g.in_pixels();
  const int64_t y_image = g.out_channels * g.out_pixels();
  const bool has_padding = l.image != x_image;
  const bool copies_x = converts || has_padding || l.channels_last != g.channels_last;
  // Unless each pixel is in exactly one patch, the data gradient's products add up.
  const bool adds_to_x =
      result == Result::X && (g.taps() > 1 || has_padding || g.out_pixels() != g.in_pixels());
  const Buffer x_copy(runtime(), copies_x ? l.images * l.image * sizeof(T) : 0);
  const Buffer x_scratch(runtime(), converts && !g.channels_last ? x_image * sizeof(T) : 0);
  const Buffer y_copy(runtime(), converts ? l.images * y_image * sizeof(T) : 0);
  for (int64_t done = first; done < end; done += l.images) {
    const int64_t images = std::min(l.images, end - done);
    const auto x = [&](int64_t n) { return advance(call.x, call.dtype, (done + n) * x_image); };
    void* stored_y = advance(call.y, call.dtype, done * y_image);
    T* padded = static_cast<T*>(copies_x ? x_copy.data() : x(0));
    T* y = static_cast<T*>(converts ? y_copy.data() : stored_y);
    if (adds_to_x || (has_padding && done == first)) std::fill_n(padded, images * l.image, T{0});
    for (int64_t n = 0; copies_x && result != Result::X && n < images; ++n)
      pad(l, x(n), call.dtype, padded, n, x_scratch.data<T>());
    if (converts && result != Result::Y) load_tile(y, stored_y, call.dtype, {.columns = images * y_image});
    multiply_round(result, l, weights, padded, y, sums, images * g.out_pixels(),
                   result == Result::W ? done > first : adds_to_x);
    for (int64_t n = 0; copies_x && result == Result::X && n < images; ++n)
      unpad(l, x(n), call.dtype, padded, n, x_scratch.data<T>());
    if (converts && result == Result::Y) store_tile(stored_y, call.dtype, {.columns = images * y_image}, y);
  }
}

/// Each group's weights as the right-hand factor, with a patch's elements in the order of `x_patch`.
template <class T>
std::vector<Packed<T>> pack_weights(const Convolution& call, const Layout& l) {
  const ConvGeometry& g = l.g;
  const Buffer ordered(runtime(), g.out_channels * g.patch() * sizeof(T));
  const Tile filter =
      l.channels_last && g.taps() > 1 ? Tile{g.taps(), l.channels, 1, g.taps()} : Tile{.columns = g.patch()};
  parallel_for(g.out_channels, g.patch(), [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * g.patch(); at < end * g.patch(); at += g.patch())
      load_tile(ordered.data<T>() + at, advance(call.w, call.dtype, at), call.dtype, filter);
  });
  const Offsets rows = grid({{l.filters, g.patch()}});
  const Offsets columns = grid({{g.patch(), 1}});
  std::vector<Packed<T>> weights(g.groups);
  for (int64_t group = 0; group < g.groups; ++group) {
    const Indexed<T> filters{ordered.data<T>() + group * l.filters * g.patch(), rows, columns};
    weights[group].pack(call.result == Result::X ? filters : filters.transposed(), /*in_parallel=*/true);
  }
  return weights;
}

/// Adds up the threads' weight gradients, in a fixed order, into the weights' own layout.
template <class T>
void sum_parts(const Layout& l, T* partial, int64_t parts, T* w) {
  const int64_t patch = l.g.patch();
  const int64_t size = l.g.out_channels * patch;
  constexpr int64_t kLine = 16;  // neighbours in `w`, written together
  const int64_t lines = ceil_div(patch, kLine);
  parallel_for(l.g.groups * lines, parts * kLine * l.filters, [&](int64_t begin, int64_t end) {
    for (int64_t job = begin; job < end; ++job) {
      const int64_t group = job / lines * l.filters * patch;
      const int64_t first = job % lines * kLine;
      const int64_t rows = std::min(kLine, patch - first);
      T* sums = partial + group + first * l.filters;
      for (int64_t part = 1; part < parts; ++part)
        std::transform(sums, sums + rows * l.filters, sums + part * size, sums, std::plus<>());
      transpose(w + group + first, patch, sums, l.filters, rows, l.filters);
    }
  });
}

template <class T>
void convolve(const Convolution& call) {
  const ConvGeometry& g = call.geometry;
  const Layout layout(g, call.result);
  const int64_t w_size = g.out_channels * g.patch();
  const bool sums = call.result == Result::W;
  const auto weights = sums ? std::vector<Packed<T>>() : pack_weights<T>(call, layout);
  const int64_t work = g.batch * g.out_pixels() * w_size;
  const int64_t parts =
      std::clamp<int64_t>(work / (4 * kGrain), 1, std::min<int64_t>(g.batch, get_num_threads()));
  const Buffer partial(runtime(), sums ? parts * w_size * sizeof(T) : 0);
  parallel_for(parts, kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      convolve_images<T>(call, layout, weights, sums ? partial.data<T>() + part * w_size : nullptr,
                         g.batch * part / parts, g.batch * (part + 1) / parts);
    }
  });
  if (!sums) return;
  const Widened<T> w(call.w, call.dtype, w_size);
  sum_parts(layout, partial.data<T>(), parts, w.data());
  w.commit();
}

}  // namespace
}  // namespace cpu

void Convolution::on_cpu() const {
  if (cpu::try_convolve_with_onednn(*this)) return;
  if (geometry.is_depthwise()) return cpu::convolve_depthwise(*this);
  cpu::visit_real(dtype, [&]<class T>(T) { cpu::convolve<T>(*this); });
}

}  // namespace lockstep::kernels
