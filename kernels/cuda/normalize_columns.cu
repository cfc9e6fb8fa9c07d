// With channels last, x is a matrix with a row for each pixel. A thread owns a pack of columns, keeps their
// factors in registers, and walks down the rows. Sums meet in shared memory first, and then in
// `reduce_lines`.

#include <lockstep/kernels/cuda/norm_sums.cuh>
#include <lockstep/kernels/cuda/normalize_columns.h>

namespace lockstep::kernels::cuda {
namespace {

/// The grid. Group norm has a matrix for each sample. It depends on the sizes alone, and so do the sums'
/// bits.
struct Columns {
  int64_t matrices;
  int64_t rows;
  int64_t channels;
  int64_t strips;  ///< of columns; a block has one part of the rows of one
  int across;      ///< threads in a block, as is the next
  int down;
  int64_t parts;

  Columns(const NormGeometry& geometry, int width)
      : matrices(geometry.per_channel() ? 1 : geometry.batch),
        rows(geometry.batch * geometry.spatial / matrices),
        channels(geometry.channels),
        strips(ceil_div(channels / width, kWarp)),
        across(static_cast<int>(ceil_div(channels / width, strips))),
        down(static_cast<int>(std::min<int64_t>(kBlock / across, rows))) {
    constexpr int64_t kBlocksToFillADevice = 1024;
    constexpr int64_t kFewestRowsPerThread = 4;
    parts = std::clamp(rows / (kFewestRowsPerThread * down), int64_t{1},
                       ceil_div(kBlocksToFillADevice, matrices * strips));
  }

  Grid grid() const { return {matrices * parts * strips, across * down}; }
};

/// This thread's share.
template <int N>
struct Column {
  const Columns& all;
  int64_t first_of_block = blockIdx.x % all.strips * all.across * N;
  int64_t part = blockIdx.x / all.strips % all.parts;
  int64_t matrix = blockIdx.x / all.strips / all.parts;
  int64_t channel = first_of_block + int64_t{threadIdx.x} % all.across * N;

  /// The last strip may be narrower than its block.
  LOCKSTEP_KERNEL_CODE bool exists() const { return channel < all.channels; }

  template <class Visit>
  LOCKSTEP_KERNEL_CODE void for_each_offset(const Visit& visit) const {
    for (int64_t row = part * all.down + threadIdx.x / all.across; row < all.rows;
         row += all.parts * all.down)
      visit((matrix * all.rows + row) * all.channels + channel);
  }

  /// Merges the block's states, into `partials[matrix, channel, part]`.
  template <class Sink, class State>
  LOCKSTEP_KERNEL_CODE void merge(const Sink& sink, const State (&own)[N], State* partials) const {
    __shared__ State states[kBlock * N];
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) states[threadIdx.x * N + k] = own[k];
    __syncthreads();
    const int width = all.across * N;
    for (int64_t i = threadIdx.x; i < width && first_of_block + i < all.channels; i += blockDim.x) {
      State state = states[i];
      for (int64_t row = 1; row < all.down; ++row) state = sink.merge(state, states[row * width + i]);
      partials[(matrix * all.channels + first_of_block + i) * all.parts + part] = state;
    }
  }
};

template <int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock)
    measure_columns_kernel(Normalize call, Columns columns, Spread<float>* partials) {
  const Column<N> own{columns};
  const MeansAndVariances<float> sink{call};
  Spread<float> spreads[N] = {};
  if (own.exists()) {
    own.for_each_offset([&](int64_t offset) {
      const auto x = load_narrow<N>(call.x, call.dtype, offset);
      const float count = spreads[0].count;
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) {
        spreads[k].count = count;  // so that the compiler divides only once
        spreads[k] = sink.merge(spreads[k], {1, x[k], 0, 0});
      }
    });
  }
  own.merge(sink, spreads, partials);
}

template <int N>
LOCKSTEP_KERNEL_CODE void load_affines(const Normalize& call, const Column<N>& own,
                                       Affine<float> (&affines)[N]) {
  LOCKSTEP_UNROLL
  for (int k = 0; k < N; ++k)
    affines[k] = {call, own.channel + k, call.geometry.set_of(own.matrix, own.channel + k)};
}

template <int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock) normalize_columns_kernel(Normalize call, Columns columns) {
  const Column<N> own{columns};
  if (!own.exists()) return;
  Affine<float> affines[N];
  load_affines(call, own, affines);
  own.for_each_offset([&](int64_t offset) {
    auto x = load_narrow<N>(call.x, call.dtype, offset);
    const auto residual =
        call.residual != nullptr ? load_narrow<N>(call.residual, call.dtype, offset) : Pack<float, N>{};
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) x[k] = call.activated(affines[k](x[k]) + residual[k]);
    store_narrow(call.y, call.dtype, offset, x);
  });
}

template <int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock)
    sum_columns_grad_kernel(NormalizeGrad call, Columns columns, Sums<float>* partials) {
  const Column<N> own{columns};
  const Normalize& forward = call.forward;
  Sums<float> sums[N] = {};
  if (own.exists()) {
    Affine<float> affines[N];
    load_affines(forward, own, affines);
    own.for_each_offset([&](int64_t offset) {
      const auto read = [&](const void* array) { return load_narrow<N>(array, forward.dtype, offset); };
      const auto x = read(forward.x);
      auto g = read(call.dy);
      const auto addend = call.addend != nullptr ? read(call.addend) : Pack<float, N>{};
      const auto y = call.dresidual != nullptr ? read(forward.y) : Pack<float, N>{};
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) {
        const float gate = call.dresidual != nullptr ? y[k] : affines[k](x[k]);
        g[k] = forward.relu && gate <= 0 ? 0 : g[k] + addend[k];
        sums[k] = {sums[k].g + g[k], sums[k].gz + g[k] * affines[k].statistics.normalized(x[k])};
      }
      if (call.dresidual != nullptr) store_narrow(call.dresidual, forward.dtype, offset, g);
    });
  }
  own.merge(SumArrays<float>{}, sums, partials);
}

/// The blocks' sums, as lines for each channel, or for each set and then with the weight.
struct ColumnPartials {
  const Sums<float>* sums;
  Normalize forward;
  int64_t parts;
  bool by_channel;

  LOCKSTEP_KERNEL_CODE Sums<float> operator()(int64_t line, int64_t position, int64_t /*inner*/) const {
    const NormGeometry& geometry = forward.geometry;
    const int64_t run = position / parts;
    const int64_t column = by_channel ? run * geometry.channels + line : line * geometry.runs() + run;
    const Sums<float> part = sums[column * parts + position % parts];
    const float weight =
        entry_or<float>(by_channel ? nullptr : forward.weight, column % geometry.channels, 1);
    return {part.g * weight, part.gz * weight};
  }
};

template <int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock)
    normalize_columns_grad_kernel(NormalizeGrad call, Columns columns, SumArrays<float> sums) {
  const Column<N> own{columns};
  const Normalize& forward = call.forward;
  if (!own.exists()) return;
  Slope<float> slopes[N];
  LOCKSTEP_UNROLL
  for (int k = 0; k < N; ++k)
    slopes[k] = {forward, sums, own.channel + k, forward.geometry.set_of(own.matrix, own.channel + k)};
  const bool gates = forward.relu && call.dresidual == nullptr;
  own.for_each_offset([&](int64_t offset) {
    const auto x = load_narrow<N>(forward.x, forward.dtype, offset);
    auto g = load_narrow<N>(call.dresidual != nullptr ? call.dresidual : call.dy, forward.dtype, offset);
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) g[k] = slopes[k](x[k], gates && slopes[k].forward(x[k]) <= 0 ? 0 : g[k]);
    store_narrow(call.dx, forward.dtype, offset, g);
  });
}

/// A type of this file's own. Each file has its own copy of a kernel, but the linker keeps one launcher for
/// equal types, so with plain `Partials` either this copy or that of normalize.cu could never run.
struct ColumnSpreads : Partials<Spread<float>> {};

/// The blocks have done most of the work, so one team for each line is enough.
template <class Source, class Sink>
void finish_lines(const Stream& stream, int64_t lines, int64_t partials, const Source& source,
                  const Sink& sink) {
  launch_reduce_lines(stream, source, sink, {lines, partials / lines, 1}, team_size(partials / lines), 1,
                      nullptr);
}

template <class Body>
void visit_columns(const NormGeometry& geometry, bool arrays_aligned, const Body& body) {
  constexpr int kWidest = kPackWidth<Half>;
  if (arrays_aligned && geometry.channels % kWidest == 0)
    return body(Width<kWidest>(), Columns(geometry, kWidest));
  body(Width<1>(), Columns(geometry, 1));
}

}  // namespace

void normalize_columns(const Normalize& call, const Stream& stream) {
  visit_columns(call.geometry, aligned(call.x, call.y, call.residual),
                [&]<int N>(Width<N>, const Columns& columns) {
                  if (!call.given_statistics) {
                    const int64_t count = columns.matrices * columns.channels * columns.parts;
                    const int64_t per_set = count / call.geometry.sets();
                    const Buffer partials(stream.device(), count * sizeof(Spread<float>));
                    auto* spreads = partials.data<Spread<float>>();
                    launch<measure_columns_kernel<N>>(columns.grid(), stream, call, columns, spreads);
                    finish_lines(stream, call.geometry.sets(), count, ColumnSpreads{{spreads, per_set}},
                                 MeansAndVariances<float>{call});
                  }
                  launch<normalize_columns_kernel<N>>(columns.grid(), stream, call, columns);
                });
}

void normalize_columns_grad(const NormalizeGrad& call, const Stream& stream) {
  const Normalize& forward = call.forward;
  const NormGeometry& geometry = forward.geometry;
  const bool packed = aligned(forward.x, forward.y, call.dy, call.addend, call.dx, call.dresidual);
  visit_columns(geometry, packed, [&]<int N>(Width<N>, const Columns& columns) {
    const int64_t count = columns.matrices * columns.channels * columns.parts;
    const Buffer partials(stream.device(), count * sizeof(Sums<float>));
    launch<sum_columns_grad_kernel<N>>(columns.grid(), stream, call, columns, partials.data<Sums<float>>());
    SumArrays<float> sums{static_cast<float*>(call.dbias), static_cast<float*>(call.dweight)};
    const auto finish = [&](int64_t lines, bool by_channel) {
      finish_lines(stream, lines, count,
                   ColumnPartials{partials.data<Sums<float>>(), forward, columns.parts, by_channel}, sums);
    };
    if (call.dweight != nullptr) finish(geometry.channels, true);
    if (call.dx == nullptr) return;
    Buffer scratch;
    if (call.dweight == nullptr || !geometry.per_channel()) {
      scratch = Buffer(stream.device(), 2 * geometry.sets() * sizeof(float));
      sums = {scratch.data<float>(), scratch.data<float>() + geometry.sets()};
      finish(geometry.sets(), geometry.per_channel());
    }
    launch<normalize_columns_grad_kernel<N>>(columns.grid(), stream, call, columns, sums);
  });
}

}  // namespace lockstep::kernels::cuda
