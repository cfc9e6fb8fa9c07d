// Batch and group norm with channels first. Their sets can be few and huge, so the sums are spread over the
// whole device and the elementwise part is a launch of its own.

#include <lockstep/kernels/cuda/layer_norm.h>
#include <lockstep/kernels/cuda/norm_sums.cuh>
#include <lockstep/kernels/cuda/normalize_columns.h>

namespace lockstep::kernels {
namespace cuda {
namespace {

/// An aligned pack, of which only some elements may belong to the run: runs of 7 x 7 start anywhere.
template <class T, int N>
struct RunPack {
  Place run;
  int64_t start;

  /// Load `position` of a line of `set_lines`, or of `channel_lines`.
  LOCKSTEP_KERNEL_CODE RunPack(const NormGeometry& geometry, bool by_channel, int64_t line,
                               int64_t position) {
    const int64_t packs = packs_per_run(geometry, N);
    const int64_t element = position / packs * geometry.spatial;
    run = by_channel ? place_in_channel(geometry, line, element) : place_in_set(geometry, line, element);
    start = (run.offset / N + position % packs) * N;
  }

  LOCKSTEP_KERNEL_CODE bool has(const NormGeometry& geometry, int k) const {
    return start + k >= run.offset && start + k < run.offset + geometry.spatial;
  }

  LOCKSTEP_KERNEL_CODE Pack<Compute<T>, N> load(const NormGeometry& geometry, const void* data) const {
    if (start + N <= geometry.numel()) return load_pack<T, N>(data, start);
    Pack<Compute<T>, N> pack;
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) pack[k] = has(geometry, k) ? load_pack<T, 1>(data, start + k)[0] : 0;
    return pack;
  }
};

/// Calls `body(k, factors)` for a pack's elements, with `factors_of(channel, set)` of the run that each is
/// in.
template <int N, class FactorsOf, class Body>
LOCKSTEP_KERNEL_CODE void for_each_in_pack(const NormGeometry& geometry, int64_t offset,
                                           const FactorsOf& factors_of, const Body& body) {
  const int64_t run = offset / geometry.spatial;
  int64_t sample = run / geometry.channels;
  int64_t channel = run - sample * geometry.channels;
  int64_t next_run = (run + 1) * geometry.spatial - offset;
  auto factors = factors_of(channel, geometry.set_of(sample, channel));
  LOCKSTEP_UNROLL
  for (int k = 0; k < N; ++k) {
    if (k > 0 && k == next_run) {
      next_run += geometry.spatial;
      channel = channel + 1 < geometry.channels ? channel + 1 : 0;
      sample += channel == 0 ? 1 : 0;
      factors = factors_of(channel, geometry.set_of(sample, channel));
    }
    body(k, factors);
  }
}

/// As `visit_rows`. With one position per channel, a pack would have one element to sum.
template <class Body>
void visit_runs(const Normalize& call, bool arrays_aligned, const Body& body) {
  visit_rows(call.dtype, call.geometry.spatial == 1 ? 1 : 0, arrays_aligned, body);
}

template <class T, int N>
struct Spreads {
  Normalize call;

  LOCKSTEP_KERNEL_CODE Spread<Compute<T>> operator()(int64_t outer, int64_t position, int64_t inner) const {
    using C = Compute<T>;
    const NormGeometry& geometry = call.geometry;
    const RunPack<T, N> pack(geometry, false, outer + inner, position);
    const auto x = pack.load(geometry, call.x);
    Spread<C> spread{};
    C origin = 0;
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) {
      origin = pack.has(geometry, k) ? x[k] : origin;
      spread.count += pack.has(geometry, k) ? 1 : 0;
    }
    if (spread.count == 0) return spread;
    // Measured from one of the elements, so that equal ones have exactly their value as their mean.
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) spread.mean += pack.has(geometry, k) ? x[k] / N - origin / N : 0;
    spread.mean = origin + spread.mean * (N / spread.count);
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) {
      const C distance = pack.has(geometry, k) ? x[k] - spread.mean : 0;
      const C shrunk = distance * Normalize::shrink_factor<C>();
      spread.squares += distance * distance;
      spread.shrunk_squares += shrunk * shrunk;
    }
    return spread;
  }
};

// Streams through x once; the statistics and weights are few, and stay in cache.
template <class T, int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock) normalize_kernel(Normalize call) {
  using C = Compute<T>;
  const auto affine_of = [&](int64_t channel, int64_t set) { return Affine<C>(call, channel, set); };
  for_each_pack<N>(
      thread_index(), thread_count(), call.geometry.numel(), true, [&]<int M>(Width<M>, int64_t offset) {
        auto x = load_pack<T, M>(call.x, offset);
        // Adding -0 changes no value, not even -0.
        const auto residual = load_pack_or<T, M>(call.residual, offset, -C{0});
        for_each_in_pack<M>(call.geometry, offset, affine_of, [&](int k, const Affine<C>& affine) {
          x[k] = call.activated(affine(x[k]) + residual[k]);
        });
        store_pack<T>(call.y, offset, x);
      });
}

void normalize(const Normalize& call, const Stream& stream) {
  const NormGeometry& geometry = call.geometry;
  if (geometry.channels_last) return normalize_columns(call, stream);
  if (is_layer_norm(geometry)) return layer_norm(call, stream);
  visit_runs(call, aligned(call.x, call.y, call.residual), [&]<class T, int N>(T, Width<N>) {
    if (!call.given_statistics)
      reduce_lines(stream, set_lines(geometry, N), Spreads<T, N>{call}, MeansAndVariances<Compute<T>>{call});
    launch<normalize_kernel<T, N>>(grid_for(stream, ceil_div(geometry.numel(), N)), stream, call);
  });
}

// By channel g is dy, and the sums are the gradients of bias and weight. By set g is dy * weight.
template <class T, int N>
struct GradientTerms {
  NormalizeGrad call;
  bool by_channel;

  LOCKSTEP_KERNEL_CODE Sums<Compute<T>> operator()(int64_t outer, int64_t position, int64_t inner) const {
    using C = Compute<T>;
    const Normalize& forward = call.forward;
    const RunPack<T, N> pack(forward.geometry, by_channel, outer + inner, position);
    const Statistics<C> statistics(forward, pack.run.set);
    const auto x = pack.load(forward.geometry, forward.x);
    const auto dy = pack.load(forward.geometry, call.dy);
    Sums<C> sums{};
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) {
      if (pack.has(forward.geometry, k))
        sums = {sums.g + dy[k], sums.gz + dy[k] * statistics.normalized(x[k])};
    }
    const C weight = entry_or<C>(by_channel ? nullptr : forward.weight, pack.run.channel, 1);
    return {sums.g * weight, sums.gz * weight};
  }
};

template <class T, int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock)
    normalize_grad_kernel(NormalizeGrad call, SumArrays<Compute<T>> sums) {
  using C = Compute<T>;
  const Normalize& forward = call.forward;
  const auto slope_of = [&](int64_t channel, int64_t set) { return Slope<C>(forward, sums, channel, set); };
  for_each_pack<N>(thread_index(), thread_count(), forward.geometry.numel(), true,
                   [&]<int M>(Width<M>, int64_t offset) {
                     const auto x = load_pack<T, M>(forward.x, offset);
                     auto dy = load_pack<T, M>(call.dy, offset);
                     for_each_in_pack<M>(forward.geometry, offset, slope_of,
                                         [&](int k, const Slope<C>& slope) { dy[k] = slope(x[k], dy[k]); });
                     store_pack<T>(call.dx, offset, dy);
                   });
}

void normalize_grad(const NormalizeGrad& call, const Stream& stream) {
  const NormGeometry& geometry = call.forward.geometry;
  if (geometry.channels_last) return normalize_columns_grad(call, stream);
  visit_runs(call.forward, aligned(call.forward.x, call.dy, call.dx), [&]<class T, int N>(T, Width<N>) {
    using C = Compute<T>;
    SumArrays<C> sums{static_cast<C*>(call.dbias), static_cast<C*>(call.dweight)};
    if (call.dweight != nullptr)
      reduce_lines(stream, channel_lines(geometry, N), GradientTerms<T, N>{call, true}, sums);
    if (call.dx == nullptr) return;
    if (is_layer_norm(geometry)) return layer_norm_grad(call, stream);
    Buffer scratch;
    if (call.dweight == nullptr || !geometry.per_channel()) {
      scratch = Buffer(stream.device(), 2 * geometry.sets() * sizeof(C));
      sums = {scratch.data<C>(), scratch.data<C>() + geometry.sets()};
      reduce_lines(stream, set_lines(geometry, N), GradientTerms<T, N>{call, geometry.per_channel()}, sums);
    }
    launch<normalize_grad_kernel<T, N>>(grid_for(stream, ceil_div(geometry.numel(), N)), stream, call, sums);
  });
}

}  // namespace
}  // namespace cuda

void Normalize::on_cuda(cuda::Stream& stream) const { cuda::normalize(*this, stream); }
void NormalizeGrad::on_cuda(cuda::Stream& stream) const { cuda::normalize_grad(*this, stream); }

}  // namespace lockstep::kernels
