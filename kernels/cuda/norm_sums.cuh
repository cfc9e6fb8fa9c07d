#pragma once

// What batch and group norm sum over their sets, as sinks for `reduce_lines`.

#include <lockstep/kernels/cuda/norm_sets.cuh>

namespace lockstep::kernels::cuda {

/// How many elements there are, their mean, and the sum of their squared distances from it.
template <class C>
struct alignas(kPackBytes) Spread {
  C count;
  C mean;
  C squares;
  C shrunk_squares;  ///< of the distances times `Normalize::shrink_factor`, in case `squares` overflows
};

// Merging spreads gives the variance in one pass over memory, without the cancellation of a sum of squares.
template <class C>
struct MeansAndVariances {
  using State = Spread<C>;
  Normalize call;

  LOCKSTEP_KERNEL_CODE State none() const { return {}; }
  LOCKSTEP_KERNEL_CODE State merge(State a, State b) const {
    const C count = a.count + b.count;
    const C share = count == 0 ? 0 : b.count / count;
    const C gap = b.mean - a.mean;
    const C pairs = a.count * share;
    const C shrunk = gap * Normalize::shrink_factor<C>();
    return {count, a.mean + gap * share, a.squares + b.squares + gap * pairs * gap,
            a.shrunk_squares + b.shrunk_squares + shrunk * pairs * shrunk};
  }
  LOCKSTEP_KERNEL_CODE void write(int64_t line, State spread) const {
    const bool fits = std::isfinite(spread.squares);
    call.write_statistics(line, spread.mean, (fits ? spread.squares : spread.shrunk_squares) / spread.count,
                          fits ? 1 : Normalize::shrink_factor<C>());
  }
};

/// The sums of g and of g * z, where z is the normalised x.
template <class C>
struct alignas(2 * sizeof(C)) Sums {
  C g;
  C gz;
};

template <class C>
struct SumArrays {
  using State = Sums<C>;
  C* g;
  C* gz;

  LOCKSTEP_KERNEL_CODE State none() const { return {}; }
  LOCKSTEP_KERNEL_CODE State merge(State a, State b) const { return {a.g + b.g, a.gz + b.gz}; }
  LOCKSTEP_KERNEL_CODE void write(int64_t line, State sums) const {
    g[line] = sums.g;
    gz[line] = sums.gz;
  }
};

/// x -> y for one channel of one set, before any residual.
template <class C>
struct Affine {
  Statistics<C> statistics;
  C weight;
  C bias;

  Affine() = default;
  LOCKSTEP_KERNEL_CODE Affine(const Normalize& call, int64_t channel, int64_t set)
      : statistics(call, set),
        weight(entry_or<C>(call.weight, channel, 1)),
        bias(entry_or<C>(call.bias, channel, 0)) {}

  LOCKSTEP_KERNEL_CODE C operator()(C x) const { return statistics.normalized(x) * weight + bias; }
};

/// dx = (g - mean(g) - z * mean(g * z)) / deviation, likewise. Batch norm's sets are its channels, so it
/// takes the sums by channel, which lack only the weight, and saves a pass over memory.
template <class C>
struct Slope {
  Affine<C> forward;
  C mean_g;
  C mean_gz;

  Slope() = default;
  LOCKSTEP_KERNEL_CODE Slope(const Normalize& call, const SumArrays<C>& sums, int64_t channel, int64_t set)
      : forward(call, channel, set) {
    const C share =
        (call.geometry.per_channel() ? forward.weight : 1) / static_cast<C>(call.geometry.set_size());
    mean_g = sums.g[set] * share;
    mean_gz = sums.gz[set] * share;
  }

  LOCKSTEP_KERNEL_CODE C operator()(C x, C dy) const {
    return (dy * forward.weight - mean_g - forward.statistics.normalized(x) * mean_gz) *
           forward.statistics.scale;
  }
};

}  // namespace lockstep::kernels::cuda
