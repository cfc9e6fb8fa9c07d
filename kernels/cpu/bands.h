#pragma once

// Pooling and depthwise convolution treat each channel alone, and so vectorise across channels. They work on
// bands: some rows of a few channels of one image, copied into the cache with their channels last. So one
// loop serves both formats and all dtypes.

#include <algorithm>
#include <vector>

#include <lockstep/kernels/calls/sliding_window.h>
#include <lockstep/kernels/cpu/convert.h>

namespace lockstep::kernels::cpu {

/// The most channels in a band. Loops always run over so many: in a narrower band they read on into the next
/// pixel, and what they write there is overwritten in its turn.
constexpr int64_t kBandLanes = 32;

struct Band {
  int64_t sample;
  int64_t channel;  ///< the first
  int64_t lanes;
  int64_t row;  ///< the first
  int64_t rows;
  int64_t height;  ///< of the whole image, as is the next
  int64_t width;
};

/// Cuts the images into jobs, each of which writes one band from one other.
class BandWalk {
 public:
  /// It reads images and writes their windows, or with `transposed` the other way.
  BandWalk(int64_t batch, int64_t channels, bool channels_last, const SlidingWindow& rows,
           const SlidingWindow& columns, bool transposed);

  /// They are numbered by sample, then by row, then by channel.
  int64_t jobs() const { return batch_ * bands_ * strips(); }
  int64_t strips() const { return ceil_div(channels_, kBandLanes); }
  /// A job's work, for `parallel_for`.
  int64_t cost() const { return band_rows_ * columns_.written() * kBandLanes * taps_; }
  Band written(int64_t job) const;
  Band read(int64_t job) const;

  /// Calls `visit(tap, offset)` for each pixel in `from` that the one at `row` and `column` of its image
  /// takes.
  template <class Visit>
  [[gnu::always_inline]] void for_each_tap(const Band& from, int64_t row, int64_t column,
                                           const Visit& visit) const {
    const Taps down = rows_.at(row);
    const Taps across = columns_.at(column);
    const int64_t tap_step = columns_.tap_step;
    const int64_t step = columns_.position_step * from.lanes;
    for (int64_t r = 0; r < down.count; ++r) {
      const int64_t tap = (down.first + r * rows_.tap_step) * taps_across_ + across.first;
      const int64_t start =
          ((down.position + r * rows_.position_step - from.row) * from.width + across.position) * from.lanes;
      for (int64_t s = 0; s < across.count; ++s) visit(tap + s * tap_step, start + s * step);
    }
  }

  /// Room for the band in `scratch`, which may grow.
  template <class T>
  static T* room(std::vector<T>& scratch, const Band& band) {
    scratch.resize(std::max<size_t>(scratch.size(), band.rows * band.width * band.lanes + kBandLanes));
    return scratch.data();
  }
  template <class T>
  const T* load(std::vector<T>& scratch, const void* images, DType dtype, const Band& band) const {
    load_tile(room(scratch, band), advance(images, dtype, offset_of(band)), dtype, tile_of(band));
    return scratch.data();
  }
  template <class T>
  void store(void* images, DType dtype, const Band& band, const T* values) const {
    store_tile(advance(images, dtype, offset_of(band)), dtype, tile_of(band), values);
  }

 private:
  /// The taps of one position that do not fall into the padding. They are evenly spaced, as is what they
  /// read.
  struct Taps {
    int64_t count = 0;
    int64_t first = 0;
    int64_t position = 0;  ///< that the first reads
  };

  struct AxisTaps {
    AxisTaps(const SlidingWindow& window, bool transposed);

    int64_t read() const { return read_size; }
    int64_t written() const { return std::ssize(by_position); }
    Taps at(int64_t position) const { return by_position[position]; }

    int64_t read_size;
    int64_t tap_step;
    int64_t position_step;
    std::vector<Taps> by_position;
  };

  int64_t offset_of(const Band& band) const;
  Tile tile_of(const Band& band) const;

  int64_t batch_;
  int64_t channels_;
  bool channels_last_;
  int64_t taps_across_;
  int64_t taps_;
  AxisTaps rows_;
  AxisTaps columns_;
  int64_t band_rows_;
  int64_t bands_;
};

}  // namespace lockstep::kernels::cpu
