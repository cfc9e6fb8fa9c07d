// The gradient of fused attention. A thread takes a tile of keys through all the queries that see it, and
// computes their weights again. With P the weights, D those after dropout, and dD = dout v':
//
//   dscores = D * dD - P * sum(dout * out)     dv = D' dout     dk = dscores' q     dq = dscores k
//
// No two threads add to one number, so the result repeats. They share out the heads, except those that have a
// bias's gradient in common. If that leaves too few jobs, each head's tiles of keys are dealt out to several
// *hands*, which have a dq each, and these are summed at the end.

#include <lockstep/kernels/cpu/attention_tiles.h>
#include <lockstep/kernels/cpu/exponential.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/sum.h>

namespace lockstep::kernels {
namespace cpu::attention {
namespace {

constexpr int64_t kMostHands = 8;

/// One thread's room.
template <class T>
class Backward {
 public:
  /// `totals` has each query's sum(dout * out).
  Backward(const FusedAttentionGrad& call, const T* totals)
      : call_(call), forward_(call.forward), totals_(totals) {}

  /// Writes these keys' dk and dv, and adds to `dq`, which is contiguous and lacks the scale.
  void run(Head shared, Range keys, T* dq) {
    loaded_.load(forward_.k, shared, keys, forward_.width);
    k_.pack(loaded_.all());
    transposed_k_.pack(loaded_.all().transposed());
    loaded_.load(forward_.v, shared, keys, forward_.value_width);
    transposed_v_.pack(loaded_.all().transposed());
    dk_.zero(keys.count, forward_.width);
    dv_.zero(keys.count, forward_.value_width);
    const int64_t group = forward_.heads / forward_.kv_heads;
    for (int64_t head = shared.head * group; head < (shared.head + 1) * group; ++head) {
      for (int64_t query = 0; query < forward_.queries; query += kTileQueries) {
        const Range queries = Range::from(query, kTileQueries, forward_.queries);
        add_tile({shared.batch, head}, queries, visible_to(forward_, queries, keys), dq);
      }
    }
    dk_.store(call_.dk, shared, keys.first);
    dv_.store(call_.dv, shared, keys.first);
  }

 private:
  void add_tile(Head at, Range queries, Range keys, T* dq) {
    if (keys.count == 0) return;
    const int64_t first = query_number(forward_, at, queries.first);
    q_.load(forward_.q, at, queries, forward_.width, forward_.scale);
    dout_.load(call_.dout, at, queries, forward_.value_width);
    const Dense<T>& dropped = recompute_weights(at, queries, keys);

    dscores_.resize(queries.count, keys.count);
    transposed_v_.multiply(dout_.all(), dscores_.all(), false);
    for (int64_t i = 0; i < queries.count; ++i) {
      T* dx = dscores_.row(i);
      const T* weight = weights_.row(i);
      const T* kept = dropped.row(i);
      const T total = totals_[first + i];
#pragma omp simd
      for (int64_t j = 0; j < keys.count; ++j) dx[j] = kept[j] * dx[j] - weight[j] * total;
      for (const HeadArray& array : call_.daddends) {
        if (array.data == nullptr) continue;
        T* sum = static_cast<T*>(address(array, at, queries.first + i, keys.first));
        for (int64_t j = 0; j < keys.count; ++j) sum[j] += dx[j];
      }
    }

    right_.pack(dout_.all());
    right_.multiply(dropped.all().transposed(), dv_.rows(0, keys.count), true);
    right_.pack(q_.all());
    right_.multiply(dscores_.all().transposed(), dk_.rows(0, keys.count), true);
    k_.multiply(dscores_.all(), {dq + first * forward_.width, q_.all().rows, q_.all().columns}, true);
  }

  /// Fills `weights_`, and returns them after dropout.
  const Dense<T>& recompute_weights(Head at, Range queries, Range keys) {
    compute_scores(forward_, at, queries, keys, q_.all(), transposed_k_, weights_);
    const auto* softmax =
        static_cast<const Softmax<T>*>(forward_.statistics) + query_number(forward_, at, queries.first);
    for (int64_t i = 0; i < queries.count; ++i) {
      T* x = weights_.row(i);
      const Softmax<T> of_row = softmax[i];
#pragma omp simd
      for (int64_t j = 0; j < keys.count; ++j) x[j] = softmax_exp(x[j] - of_row.shift) * of_row.factor;
    }
    if (forward_.dropout.state == nullptr) return weights_;
    dropped_.resize(queries.count, keys.count);
    drop_tile(forward_, at, queries, keys, weights_, dropped_);
    return dropped_;
  }

  const FusedAttentionGrad& call_;
  const FusedAttention& forward_;
  const T* totals_;
  Dense<T> loaded_, q_, dout_, weights_, dropped_, dscores_, dk_, dv_;
  Packed<T> k_, transposed_k_, transposed_v_, right_;
};

/// Calls `body(head, queries, room)` on all queries, a tile at a time and in parallel.
template <class T, class Body>
void for_each_query_tile(const FusedAttention& call, const Body& body) {
  const int64_t tiles = ceil_div(call.queries, kTileQueries);
  const int64_t cost = std::min(kTileQueries, call.queries) * call.width;
  parallel_for(call.batch * call.heads * tiles, cost, [&](int64_t begin, int64_t end) {
    std::array<Dense<T>, 2> room;
    for (int64_t job = begin; job < end; ++job) {
      body(Head{job / tiles / call.heads, job / tiles % call.heads},
           Range::from(job % tiles * kTileQueries, kTileQueries, call.queries), room);
    }
  });
}

template <class T>
void compute_totals(const FusedAttentionGrad& call, T* totals) {
  const FusedAttention& forward = call.forward;
  const int64_t width = forward.value_width;
  const int64_t per_head = forward.queries * width;
  const HeadArray wide{forward.wide_out, kComputeDType<T>, {forward.heads * per_head, per_head, width, 1}};
  for_each_query_tile<T>(forward, [&](Head at, Range queries, std::array<Dense<T>, 2>& room) {
    room[0].load(wide.data != nullptr ? wide : forward.out, at, queries, width);
    room[1].load(call.dout, at, queries, width);
    for (int64_t i = 0; i < queries.count; ++i) {
      totals[query_number(forward, at, queries.first + i)] = static_cast<T>(sum_of(
          width, [out = room[0].row(i), dout = room[1].row(i)](int64_t j) { return out[j] * dout[j]; }));
    }
  });
}

/// How many samples (`dim` 0) or heads (1) of the `count` can go to different threads.
int64_t independent(const FusedAttentionGrad& call, int dim, int64_t count) {
  const auto sums_them = [dim](const HeadArray& array) {
    return array.data != nullptr && array.strides[dim] == 0;
  };
  return std::ranges::any_of(call.daddends, sums_them) ? 1 : count;
}

template <class T>
void differentiate(const FusedAttentionGrad& call) {
  const FusedAttention& forward = call.forward;
  const int64_t samples = independent(call, 0, forward.batch);
  const int64_t heads = independent(call, 1, forward.kv_heads);
  const int64_t threads = get_num_threads();
  const int64_t owners = samples * heads;
  const int64_t hands = std::min({owners >= 4 * threads ? 1 : threads / std::gcd(threads, owners),
                                  ceil_div(forward.keys, kTileKeys), kMostHands});
  const int64_t queries = forward.batch * forward.heads * forward.queries;
  const int64_t dq_size = queries * forward.width;
  const Buffer totals(Device::cpu(), queries * sizeof(T));
  const Buffer dqs(Device::cpu(), hands * dq_size * sizeof(T));
  runtime().zero(dqs.data(), hands * dq_size * sizeof(T));
  compute_totals(call, totals.data<T>());

  const int64_t cost =
      queries / owners * forward.keys / hands * ceil_div(forward.width + forward.value_width, 4);
  parallel_for(owners * hands, cost, [&](int64_t begin, int64_t end) {
    Backward<T> backward(call, totals.data<T>());
    for (int64_t job = begin; job < end; ++job) {
      const int64_t hand = job % hands;
      for (int64_t batch = job / hands / heads; batch < forward.batch; batch += samples) {
        for (int64_t head = job / hands % heads; head < forward.kv_heads; head += heads) {
          for (int64_t key = hand * kTileKeys; key < forward.keys; key += hands * kTileKeys)
            backward.run({batch, head}, Range::from(key, kTileKeys, forward.keys),
                         dqs.data<T>() + hand * dq_size);
        }
      }
    }
  });

  for_each_query_tile<T>(forward, [&](Head at, Range some, std::array<Dense<T>, 2>& room) {
    Dense<T>& dq = room[0];
    dq.zero(some.count, forward.width);
    for (int64_t hand = 0; hand < hands; ++hand) {
      const T* part = dqs.data<T>() + hand * dq_size + query_number(forward, at, some.first) * forward.width;
      std::transform(part, part + dq.size(), dq.row(0), dq.row(0), std::plus<>());
    }
    dq.scale(0, some.count, static_cast<T>(forward.scale));
    dq.store(call.dq, at, some.first);
  });
}

}  // namespace
}  // namespace cpu::attention

void FusedAttentionGrad::on_cpu() const {
  cpu::visit_real(forward.q.dtype, [&]<class T>(T) { cpu::attention::differentiate<T>(*this); });
}

}  // namespace lockstep::kernels
