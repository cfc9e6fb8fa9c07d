#include <algorithm>
#include <numeric>

#include <lockstep/kernels/cpu/bands.h>

namespace lockstep::kernels::cpu {

BandWalk::AxisTaps::AxisTaps(const SlidingWindow& window, bool transposed)
    : read_size(transposed ? window.output : window.input),
      tap_step(transposed ? window.stride / std::gcd(window.stride, window.dilation) : 1),
      position_step(transposed ? -window.dilation * tap_step / window.stride : window.dilation),
      by_position(transposed ? window.input : window.output) {
  for (int64_t at = 0; at < written(); ++at) {
    Taps& taps = by_position[at];
    for (int64_t tap = 0; tap < window.size && taps.count == 0; ++tap) {
      const int64_t position = transposed ? window.reader(at, tap) : window.source(at, tap);
      if (position < 0) continue;
      const int64_t room =
          transposed ? position / -position_step : (read_size - 1 - position) / position_step;
      taps = {1 + std::min(room, (window.size - 1 - tap) / tap_step), tap, position};
    }
  }
}

BandWalk::BandWalk(int64_t batch, int64_t channels, bool channels_last, const SlidingWindow& rows,
                   const SlidingWindow& columns, bool transposed)
    : batch_(batch),
      channels_(channels),
      channels_last_(channels_last),
      taps_across_(columns.size),
      taps_(std::min(rows.size, rows.input) * std::min(columns.size, columns.input)),
      rows_(rows, transposed),
      columns_(columns, transposed) {
  // About this many pixels of the larger side stay in the L2 cache. Bands overlap by a window, so they are
  // taller than one.
  constexpr int64_t kBandPixels = 1024;
  const int64_t image_rows = std::max(kBandPixels / columns.input, 2 * rows.size);
  bands_ = std::min(ceil_div(rows.input, image_rows), rows_.written());
  band_rows_ = ceil_div(rows_.written(), bands_);
  bands_ = ceil_div(rows_.written(), band_rows_);
}

Band BandWalk::written(int64_t job) const {
  const int64_t channel = job % strips() * kBandLanes;
  const int64_t row = job / strips() % bands_ * band_rows_;
  return {.sample = job / strips() / bands_,
          .channel = channel,
          .lanes = std::min(kBandLanes, channels_ - channel),
          .row = row,
          .rows = std::min(band_rows_, rows_.written() - row),
          .height = rows_.written(),
          .width = columns_.written()};
}

Band BandWalk::read(int64_t job) const {
  Band band = written(job);
  int64_t first = rows_.read();
  int64_t end = 0;
  for (int64_t row = band.row; row < band.row + band.rows; ++row) {
    const Taps taps = rows_.at(row);
    if (taps.count == 0) continue;
    const int64_t last = taps.position + (taps.count - 1) * rows_.position_step;
    first = std::min({first, taps.position, last});
    end = std::max({end, taps.position + 1, last + 1});
  }
  band.row = std::min(first, end);
  band.rows = end - band.row;
  band.height = rows_.read();
  band.width = columns_.read();
  return band;
}

int64_t BandWalk::offset_of(const Band& band) const {
  const int64_t pixels = band.height * band.width;
  const int64_t pixel = band.row * band.width;
  return band.sample * channels_ * pixels +
         (channels_last_ ? pixel * channels_ + band.channel : band.channel * pixels + pixel);
}

Tile BandWalk::tile_of(const Band& band) const {
  return {.rows = band.rows * band.width,
          .columns = band.lanes,
          .row_stride = channels_last_ ? channels_ : 1,
          .column_stride = channels_last_ ? 1 : band.height * band.width};
}

}  // namespace lockstep::kernels::cpu
