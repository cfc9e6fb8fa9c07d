#include <algorithm>
#include <vector>

#include <lockstep/kernels/calls/embedding.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/parallel.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

/// Sorts stretches side by side, and then merges neighbours until one is left.
void sort_in_parallel(std::vector<int64_t>& keys) {
  constexpr int64_t kShortestStretch = 4096;
  const int64_t count = std::ssize(keys);
  const auto at = [&](int64_t i) { return keys.begin() + std::min(i, count); };
  int64_t length = std::max(kShortestStretch, ceil_div(count, get_num_threads()));
  parallel_for(ceil_div(count, length), kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) std::sort(at(i * length), at((i + 1) * length));
  });
  for (; length < count; length *= 2) {
    parallel_for(ceil_div(count, 2 * length), kGrain, [&](int64_t begin, int64_t end) {
      for (int64_t i = 2 * begin; i < 2 * end; i += 2)
        std::inplace_merge(at(i * length), at((i + 1) * length), at((i + 2) * length));
    });
  }
}

template <class T>
void embedding_grad(const EmbeddingGrad& call) {
  const int64_t width = call.width;
  SortedLookups sorted(call);
  std::vector<int64_t> keys(call.count);
  for (int64_t i = 0; i < call.count; ++i) keys[i] = sorted.key(call, i);
  sort_in_parallel(keys);
  sorted.keys = keys.data();

  const auto dy = Widened<T>::input(call.dy, call.dtype, call.count * width);
  const auto add = [width](T* __restrict sum, const T* __restrict term) {
    for (int64_t i = 0; i < width; ++i) sum[i] += term[i];
  };
  std::vector<T> chunk_sums(sorted.chunks() * width);
  parallel_for(sorted.chunks(), sorted.chunk() * width, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const int64_t first = chunk * sorted.chunk();
      if (!sorted.starts_whole_chunk(first)) continue;
      for (int64_t i = first; i < first + sorted.chunk(); ++i)
        add(&chunk_sums[chunk * width], dy.data() + sorted.position(i) * width);
    }
  });

  auto* out = static_cast<T*>(call.out);
  const auto factor = static_cast<T>(weight_or(call.weight, call.alpha));
  parallel_for(call.accumulate ? 0 : call.rows.size * width, 1,
               [&](int64_t begin, int64_t end) { std::fill(out + begin, out + end, T{0}); });
  parallel_for(call.count, width, [&](int64_t begin, int64_t end) {
    std::vector<T> sums(width);
    T* sum = sums.data();
    for (int64_t first = begin; first < end; ++first) {
      if (!sorted.starts_run(first)) continue;
      std::fill_n(sum, width, T{0});
      sorted.for_each_term(
          first, [&](int64_t position) { add(sum, dy.data() + position * width); },
          [&](int64_t chunk) { add(sum, &chunk_sums[chunk * width]); });
      T* row = out + sorted.row(first) * width;
      for (int64_t i = 0; i < width; ++i) row[i] += weighted(sum[i], factor);
    }
  });
}

}  // namespace
}  // namespace cpu

void EmbeddingGrad::on_cpu() const {
  cpu::visit_real(dtype, [&]<class T>(T) { cpu::embedding_grad<T>(*this); });
}

}  // namespace lockstep::kernels
