#include <utility>

#include <lockstep/kernels/calls/embedding.h>
#include <lockstep/kernels/cuda/merge_sort.cuh>
#include <lockstep/kernels/cuda/pack.cuh>

namespace lockstep::kernels {
namespace cuda {
namespace {

LOCKSTEP_KERNEL __launch_bounds__(kBlock)
    merge_keys_kernel(EmbeddingGrad call, SortedLookups in, int64_t length, int64_t* out) {
  const auto key = [&](int64_t i) { return length == 1 ? in.key(call, i) : in.keys[i]; };
  for (int64_t i = thread_index(); i < in.count; i += thread_count())
    out[merged_place(i, in.count, length, key)] = key(i);
}

Buffer sort_keys(const EmbeddingGrad& call, SortedLookups lookups, const Stream& stream) {
  Buffer sorted(stream.device(), call.count * sizeof(int64_t));
  Buffer spare(stream.device(), call.count * sizeof(int64_t));
  for (int64_t length = 1; length == 1 || length < call.count; length *= kMergeWays) {
    lookups.keys = sorted.data<int64_t>();
    launch<merge_keys_kernel>(grid_for(stream, call.count), stream, call, lookups, length,
                              spare.data<int64_t>());
    std::swap(sorted, spare);
  }
  return sorted;
}

// A thread owns a pack of columns of one chunk, or in the second launch of one run. Its neighbours own the
// next packs, so a warp reads a stretch of one row and takes the same branches.
template <class T, int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock)
    sum_lookups_kernel(EmbeddingGrad call, SortedLookups sorted, void* chunk_sums, bool of_chunks) {
  using C = Compute<T>;
  const int64_t packs = call.width / N;
  const int64_t items = (of_chunks ? sorted.chunks() : sorted.count) * packs;
  for (int64_t item = thread_index(); item < items; item += thread_count()) {
    const int64_t owner = item / packs;
    const int64_t column = (item - owner * packs) * N;
    Pack<C, N> sum{};
    const auto add = [&](const Pack<C, N>& term) {
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) sum[k] += term[k];
    };
    const auto add_single = [&](int64_t position) {
      add(load_pack<T, N>(call.dy, position * call.width + column));
    };
    if (of_chunks && sorted.starts_whole_chunk(owner * sorted.chunk())) {
      for (int64_t i = 0; i < sorted.chunk(); ++i) add_single(sorted.position(owner * sorted.chunk() + i));
      store_pack<C>(chunk_sums, owner * call.width + column, sum);
    } else if (!of_chunks && sorted.starts_run(owner)) {
      sorted.for_each_term(owner, add_single, [&](int64_t chunk) {
        add(load_pack<C, N>(chunk_sums, chunk * call.width + column));
      });
      const int64_t at = sorted.row(owner) * call.width + column;
      const auto factor = static_cast<C>(weight_or(call.weight, call.alpha));
      Pack<C, N> total = load_pack<C, N>(call.out, at);
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) total[k] += weighted(sum[k], factor);
      store_pack<C>(call.out, at, total);
    }
  }
}

void embedding_grad(const EmbeddingGrad& call, const Stream& stream) {
  const int64_t row_bytes = call.width * element_size(compute_dtype(call.dtype));
  if (!call.accumulate) runtime(stream.device()).zero(call.out, call.rows.size * row_bytes);
  SortedLookups sorted(call);
  const Buffer keys = sort_keys(call, sorted, stream);
  sorted.keys = keys.data<int64_t>();
  const Buffer chunk_sums(stream.device(), sorted.chunks() * row_bytes);
  visit_rows(call.dtype, call.width, aligned(call.dy, call.out), [&]<class T, int N>(T, Width<N>) {
    for (const bool of_chunks : {true, false}) {
      const int64_t items = (of_chunks ? sorted.chunks() : sorted.count) * (call.width / N);
      if (items > 0)
        launch<sum_lookups_kernel<T, N>>(grid_for(stream, items), stream, call, sorted, chunk_sums.data(),
                                         of_chunks);
    }
  });
}

}  // namespace
}  // namespace cuda

void EmbeddingGrad::on_cuda(cuda::Stream& stream) const { cuda::embedding_grad(*this, stream); }

}  // namespace lockstep::kernels
