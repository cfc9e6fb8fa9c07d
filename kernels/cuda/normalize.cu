// Batch and group norm. Their sets can be few and huge, so the sums are spread over the whole device and
// the elementwise part is a launch of its own.

#include <lockstep/kernels/cuda/layer_norm.h>
#include <lockstep/kernels/cuda/norm_sets.cuh>

namespace lockstep::kernels {
namespace cuda {
namespace {

/// How many elements there are, their mean, and the sum of their squared distances from it.
template <class C>
struct Spread {
  C count;
  C mean;
  C squares;
  C shrunk_squares;  ///< of the distances times `Normalize::shrink_factor`, in case `squares` overflows
};

template <class T, int N>
struct Spreads {
  Normalize call;

  LOCKSTEP_KERNEL_CODE Spread<Compute<T>> operator()(int64_t outer, int64_t position, int64_t inner) const {
    const auto x = load_pack<T, N>(call.x, place_in_set(call.geometry, outer + inner, position * N).offset);
    using C = Compute<T>;
    Spread<C> spread{N, 0, 0, 0};
    // Measured from the first element, so that equal elements have exactly their value as their mean.
    LOCKSTEP_UNROLL
    for (int k = 1; k < N; ++k) spread.mean += x[k] / N - x[0] / N;
    spread.mean += x[0];
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) {
      const C distance = x[k] - spread.mean;
      const C shrunk = distance * Normalize::shrink_factor<C>();
      spread.squares += distance * distance;
      spread.shrunk_squares += shrunk * shrunk;
    }
    return spread;
  }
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

// Streams through x once; the statistics and weights are few, and stay in cache.
template <class T, int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock) normalize_kernel(Normalize call) {
  using C = Compute<T>;
  for (int64_t offset = thread_index() * N; offset < call.geometry.numel(); offset += thread_count() * N) {
    const Place place = place_at(call.geometry, offset);
    const Statistics<C> statistics(call, place.set);
    const C weight = entry_or<C>(call.weight, place.channel, 1);
    const C bias = entry_or<C>(call.bias, place.channel, 0);
    auto x = load_pack<T, N>(call.x, offset);
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) x[k] = statistics.normalized(x[k]) * weight + bias;
    store_pack<T>(call.y, offset, x);
  }
}

void normalize(const Normalize& call, const Stream& stream) {
  const NormGeometry& geometry = call.geometry;
  if (is_layer_norm(geometry)) return layer_norm(call, stream);
  visit_rows(call.dtype, geometry.spatial, aligned(call.x, call.y), [&]<class T, int N>(T, Width<N>) {
    if (!call.given_statistics)
      reduce_lines(stream, set_lines(geometry, N), Spreads<T, N>{call}, MeansAndVariances<Compute<T>>{call});
    launch<normalize_kernel<T, N>>(grid_for(stream, geometry.numel() / N), stream, call);
  });
}

/// The sums of g and of g * z, where z is the normalised x.
template <class C>
struct Sums {
  C g;
  C gz;
};

// By channel g is dy, and the sums are the gradients of bias and weight. By set g is dy * weight.
template <class T, int N>
struct GradientTerms {
  NormalizeGrad call;
  bool by_channel;

  LOCKSTEP_KERNEL_CODE Sums<Compute<T>> operator()(int64_t outer, int64_t position, int64_t inner) const {
    using C = Compute<T>;
    const Normalize& forward = call.forward;
    const Place place = by_channel ? place_in_channel(forward.geometry, outer + inner, position * N)
                                   : place_in_set(forward.geometry, outer + inner, position * N);
    const Statistics<C> statistics(forward, place.set);
    const auto x = load_pack<T, N>(forward.x, place.offset);
    const auto dy = load_pack<T, N>(call.dy, place.offset);
    Sums<C> sums{};
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) sums = {sums.g + dy[k], sums.gz + dy[k] * statistics.normalized(x[k])};
    const C weight = entry_or<C>(by_channel ? nullptr : forward.weight, place.channel, 1);
    return {sums.g * weight, sums.gz * weight};
  }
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

// dx = (g - mean(g) - z * mean(g * z)) / deviation. Batch norm's sets are its channels, so it takes the
// sums by channel, which lack only the weight, and saves a pass over memory.
template <class T, int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock)
    normalize_grad_kernel(NormalizeGrad call, SumArrays<Compute<T>> sums) {
  using C = Compute<T>;
  const Normalize& forward = call.forward;
  const NormGeometry& geometry = forward.geometry;
  for (int64_t offset = thread_index() * N; offset < geometry.numel(); offset += thread_count() * N) {
    const Place place = place_at(geometry, offset);
    const Statistics<C> statistics(forward, place.set);
    const C weight = entry_or<C>(forward.weight, place.channel, 1);
    const C share = (geometry.per_channel() ? weight : 1) / static_cast<C>(geometry.set_size());
    const C mean_g = sums.g[place.set] * share;
    const C mean_gz = sums.gz[place.set] * share;
    const auto x = load_pack<T, N>(forward.x, offset);
    auto dy = load_pack<T, N>(call.dy, offset);
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k)
      dy[k] = (dy[k] * weight - mean_g - statistics.normalized(x[k]) * mean_gz) * statistics.scale;
    store_pack<T>(call.dx, offset, dy);
  }
}

void normalize_grad(const NormalizeGrad& call, const Stream& stream) {
  const NormGeometry& geometry = call.forward.geometry;
  const bool packed = aligned(call.forward.x, call.dy, call.dx);
  visit_rows(call.forward.dtype, geometry.spatial, packed, [&]<class T, int N>(T, Width<N>) {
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
    launch<normalize_grad_kernel<T, N>>(grid_for(stream, geometry.numel() / N), stream, call, sums);
  });
}

}  // namespace
}  // namespace cuda

void Normalize::on_cuda(cuda::Stream& stream) const { cuda::normalize(*this, stream); }
void NormalizeGrad::on_cuda(cuda::Stream& stream) const { cuda::normalize_grad(*this, stream); }

}  // namespace lockstep::kernels
