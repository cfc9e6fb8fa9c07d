#include <lockstep/kernels/calls/attention.h>
#include <lockstep/kernels/cuda/dropout.cuh>
#include <lockstep/kernels/cuda/exponential_sum.cuh>

namespace lockstep::kernels {
namespace cuda {
namespace {

/// The softmax's argument, which is never stored.
template <class T, int N>
struct Logits {
  using C = Compute<T>;
  const AttentionSoftmax& call;
  int64_t row;
  int64_t visible;
  int64_t starts[4];

  LOCKSTEP_KERNEL_CODE Logits(const AttentionSoftmax& of, int64_t in_row)
      : call(of), row(in_row), visible(of.visible(in_row)) {
    call.rows.locate(row, starts);
  }

  LOCKSTEP_KERNEL_CODE Pack<C, N> operator()(int64_t key) const {
    // The keys above a causal diagonal are not read.
    auto x = load_pack_or<C, N>(key < visible ? call.scores : nullptr, row * call.keys + key, -INFINITY);
    if (key >= visible) return x;
    const auto first = load_pack_or<C, N>(call.addends[0], starts[0] + key, 0);
    const auto second = load_pack_or<C, N>(call.addends[1], starts[1] + key, 0);
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k)
      x[k] = key + k < visible ? x[k] * static_cast<C>(call.scale) + first[k] + second[k] : -INFINITY;
    if (call.allowed == nullptr) return x;
    const auto allowed =
        *reinterpret_cast<const Pack<uint8_t, N>*>(call.allowed + starts[AttentionSoftmax::kAllowed] + key);
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) x[k] = allowed[k] != 0 ? x[k] : -INFINITY;
    return x;
  }
};

// A team owns a row, so its second reading comes from cache. The bias and the masks are shared by many rows
// and stay there too.
template <class T, int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock, 2) attention_softmax_kernel(AttentionSoftmax call, int size) {
  using C = Compute<T>;
  const Team team(size);
  const RandomState state = call.dropped != nullptr ? *call.dropout.state : RandomState{};
  for (int64_t row = team.index(); row < call.rows.numel; row += team.count()) {
    const Logits<T, N> logits(call, row);
    ExponentialSum<C> total;
    for (int64_t key = team.lane() * N; key < call.keys; key += size * N) total.add(logits(key));
    total.merge(team);
    const C inverse = total.sum == 0 ? 0 : 1 / total.sum;
    for (int64_t key = team.lane() * N; key < call.keys; key += size * N) {
      auto x = logits(key);
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) x[k] = std::exp(x[k] - total.shift()) * inverse;
      const int64_t at = row * call.keys + key;
      store_pack<T>(call.weights, at, x);
      if (call.dropped == nullptr) continue;
      const int64_t place = call.dropout_start + logits.starts[AttentionSoftmax::kDropout] + key;
      store_pack<T>(call.dropped, at, drop(call.dropout, state, place, x));
    }
  }
}

/// Whether every row starts on a pack of the results.
bool has_packed_rows(const AttentionSoftmax& call) {
  const int64_t steps = call.rows.stride_bits() | call.dropout_start |
                        static_cast<int64_t>(reinterpret_cast<uintptr_t>(call.allowed));
  return steps % (kPackBytes / element_size(call.dtype)) == 0 &&
         aligned(call.scores, call.addends[0], call.addends[1], call.weights, call.dropped);
}

void attention_softmax(const AttentionSoftmax& call, const Stream& stream) {
  const bool packed = has_packed_rows(call);
  visit_rows(call.dtype, call.keys, packed, [&]<class T, int N>(T, Width<N>) {
    const int size = team_size(call.keys / N);
    launch<attention_softmax_kernel<T, N>>(grid_of_teams(stream, call.rows.numel, size), stream, call, size);
  });
}

template <class T, int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock) attention_softmax_grad_kernel(AttentionSoftmaxGrad call, int size) {
  using C = Compute<T>;
  const Team team(size);
  for (int64_t row = team.index(); row < call.rows; row += team.count()) {
    const int64_t first = row * call.keys + team.lane() * N;
    const int64_t end = (row + 1) * call.keys;
    C sum = 0;
    C mass = 0;
    for (int64_t i = first; i < end; i += size * N) {
      const auto dy = load_pack<C, N>(call.dy, i);
      const auto y = load_pack<T, N>(call.dropped, i);
      const auto weight = load_pack<T, N>(call.weights, i);
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) {
        sum += dy[k] * y[k];
        mass += weight[k];
      }
    }
    sum = team.sum(sum);
    mass = team.sum(mass);
    sum = mass == 0 ? 0 : sum / mass;
    for (int64_t i = first; i < end; i += size * N) {
      auto dy = load_pack<C, N>(call.dy, i);
      const auto y = load_pack<T, N>(call.dropped, i);
      const auto weight = load_pack<T, N>(call.weights, i);
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) dy[k] = dy[k] * y[k] - weight[k] * sum;
      if (call.daddends != nullptr) store_pack<C>(call.daddends, i, dy);
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) dy[k] *= static_cast<C>(call.scale);
      store_pack<T>(call.dscores, i, dy);
    }
  }
}

void attention_softmax_grad(const AttentionSoftmaxGrad& call, const Stream& stream) {
  const bool packed = aligned(call.weights, call.dropped, call.dy, call.dscores, call.daddends);
  visit_rows(call.dtype, call.keys, packed, [&]<class T, int N>(T, Width<N>) {
    const int size = team_size(call.keys / N);
    launch<attention_softmax_grad_kernel<T, N>>(grid_of_teams(stream, call.rows, size), stream, call, size);
  });
}

}  // namespace
}  // namespace cuda

void AttentionSoftmax::on_cuda(cuda::Stream& stream) const { cuda::attention_softmax(*this, stream); }
void AttentionSoftmaxGrad::on_cuda(cuda::Stream& stream) const {
  cuda::attention_softmax_grad(*this, stream);
}

}  // namespace lockstep::kernels
