#pragma once

// Where the elements of a normalisation's sets and channels lie, with channels first.

#include <lockstep/kernels/calls/normalize.h>
#include <lockstep/kernels/cuda/pack.cuh>
#include <lockstep/kernels/cuda/reduce_lines.cuh>

namespace lockstep::kernels::cuda {

struct Place {
  int64_t offset;
  int64_t channel;
  int64_t set;
};

LOCKSTEP_KERNEL_CODE Place place_in_set(const NormGeometry& geometry, int64_t set, int64_t element) {
  const int64_t run = geometry.spatial == 1 ? element : element / geometry.spatial;
  return {geometry.offset(set, run) + element - run * geometry.spatial, geometry.channel(set, run), set};
}

LOCKSTEP_KERNEL_CODE Place place_in_channel(const NormGeometry& geometry, int64_t channel, int64_t element) {
  const int64_t sample = geometry.spatial == 1 ? element : element / geometry.spatial;
  return {(sample * (geometry.channels - 1) + channel) * geometry.spatial + element, channel,
          geometry.groups == 1 ? sample : geometry.set_of(sample, channel)};
}

LOCKSTEP_KERNEL_CODE Place place_at(const NormGeometry& geometry, int64_t offset) {
  const int64_t run = offset / geometry.spatial;
  const int64_t channel = run % geometry.channels;
  return {offset, channel, geometry.set_of(run / geometry.channels, channel)};
}

/// The most aligned packs that a run touches.
constexpr int64_t packs_per_run(const NormGeometry& geometry, int width) {
  return geometry.spatial % width == 0 ? geometry.spatial / width
                                       : (geometry.spatial + 2 * width - 2) / width;
}

// One of `outer` and `inner` is always 1, so a line's number is the sum of its two indices.
inline Lines channel_lines(const NormGeometry& geometry, int width) {
  if (geometry.spatial == 1) return {1, geometry.batch, geometry.channels};
  return {geometry.channels, geometry.batch * packs_per_run(geometry, width), 1};
}

inline Lines set_lines(const NormGeometry& geometry, int width) {
  return geometry.per_channel() ? channel_lines(geometry, width)
                                : Lines{geometry.sets(), geometry.runs() * packs_per_run(geometry, width), 1};
}

template <class C>
LOCKSTEP_KERNEL_CODE C entry_or(const void* array, int64_t index, C fallback) {
  return array != nullptr ? static_cast<const C*>(array)[index] : fallback;
}

template <class C>
struct Statistics {
  C mean;
  C scale;

  Statistics() = default;
  LOCKSTEP_KERNEL_CODE Statistics(const Normalize& call, int64_t set)
      : mean(static_cast<const C*>(call.mean)[set]), scale(static_cast<const C*>(call.inverse_std)[set]) {}

  LOCKSTEP_KERNEL_CODE C normalized(C x) const { return (x - mean) * scale; }
};

}  // namespace lockstep::kernels::cuda
