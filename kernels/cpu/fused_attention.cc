// Attention with a running softmax. A thread takes some queries of one head through all the keys, a tile at
// a time. It keeps each query's largest score so far, and rescales its sums when that rises.

#include <lockstep/kernels/cpu/attention_tiles.h>
#include <lockstep/kernels/cpu/exponential.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/sum.h>

namespace lockstep::kernels {
namespace cpu::attention {
namespace {

/// So many queries share the work of packing a tile of keys and values.
constexpr int64_t kBlockQueries = 4 * kTileQueries;

/// One thread's room.
template <class T>
class Forward {
 public:
  explicit Forward(const FusedAttention& call) : call_(call) {}

  void run(Head at, Range queries) {
    const Head shared{at.batch, at.head / (call_.heads / call_.kv_heads)};
    q_.load(call_.q, at, queries, call_.width, call_.scale);
    out_.zero(queries.count, call_.value_width);
    largest_.assign(queries.count, -INFINITY);
    sums_.assign(queries.count, 0);
    for (int64_t key = 0; key < call_.keys; key += kTileKeys) {
      const Range keys = visible_to(call_, queries, Range::from(key, kTileKeys, call_.keys));
      if (keys.count == 0) break;
      loaded_.load(call_.k, shared, keys, call_.width);
      transposed_k_.pack(loaded_.all().transposed());
      loaded_.load(call_.v, shared, keys, call_.value_width);
      v_.pack(loaded_.all());
      for (int64_t row = 0; row < queries.count; row += kTileQueries) {
        const Range some = Range::from(queries.first + row, kTileQueries, queries.end());
        add_tile(at, row, some, visible_to(call_, some, keys));
      }
    }
    finish(at, queries);
  }

 private:
  /// `row` is where `queries` start in the block.
  void add_tile(Head at, int64_t row, Range queries, Range keys) {
    if (keys.count == 0) return;
    compute_scores(call_, at, queries, keys, q_.rows(row, queries.count), transposed_k_, scores_);
    for (int64_t i = 0; i < queries.count; ++i) {
      T* x = scores_.row(i);
      T& largest = largest_[row + i];
      const T before = std::exchange(largest, largest_of(largest, x, keys.count));
      const T shift = shift_for(largest);
      if (largest != before) {
        const T shrink = softmax_exp(before - shift);
        sums_[row + i] *= shrink;
        out_.scale(row + i, 1, shrink);
      }
      sums_[row + i] += sum_of(keys.count, [=](int64_t j) { return x[j] = softmax_exp(x[j] - shift); });
    }
    if (call_.dropout.state != nullptr) drop_tile(call_, at, queries, keys, scores_, scores_);
    v_.multiply(scores_.all(), out_.rows(row, queries.count), true);
  }

  void finish(Head at, Range queries) {
    const int64_t first = query_number(call_, at, queries.first);
    for (int64_t i = 0; i < queries.count; ++i) {
      const auto factor = static_cast<T>(sums_[i] == 0 ? 0 : 1 / sums_[i]);
      out_.scale(i, 1, factor);
      if (call_.statistics != nullptr)
        static_cast<Softmax<T>*>(call_.statistics)[first + i] = {shift_for(largest_[i]), factor};
    }
    out_.store(call_.out, at, queries.first);
    if (call_.wide_out != nullptr)
      std::copy_n(out_.row(0), out_.size(), static_cast<T*>(call_.wide_out) + first * call_.value_width);
  }

  const FusedAttention& call_;
  Dense<T> q_, out_, loaded_, scores_;
  Packed<T> transposed_k_, v_;
  std::vector<T> largest_;
  std::vector<double> sums_;
};

template <class T>
void attend(const FusedAttention& call) {
  const int64_t heads = call.batch * call.heads;
  // Few heads are cut into more blocks, so that each thread gets several.
  const int64_t wanted = heads % get_num_threads() == 0 ? 1 : ceil_div(4 * get_num_threads(), heads);
  const int64_t size = std::min(kBlockQueries, round_up(ceil_div(call.queries, wanted), kTileQueries));
  const int64_t blocks = ceil_div(call.queries, size);
  const int64_t cost = std::min(size, call.queries) * call.keys * ceil_div(call.width + call.value_width, 8);
  parallel_for(heads * blocks, cost, [&](int64_t begin, int64_t end) {
    Forward<T> forward(call);
    for (int64_t job = begin; job < end; ++job) {
      // Under a causal mask the last blocks cost most, so they alternate with the first.
      const int64_t turn = job % blocks;
      const int64_t block = turn % 2 == 0 ? turn / 2 : blocks - 1 - turn / 2;
      forward.run({job / blocks / call.heads, job / blocks % call.heads},
                  Range::from(block * size, size, call.queries));
    }
  });
}

}  // namespace
}  // namespace cpu::attention

void FusedAttention::on_cpu() const {
  cpu::visit_real(q.dtype, [&]<class T>(T) { cpu::attention::attend<T>(*this); });
}

}  // namespace lockstep::kernels
