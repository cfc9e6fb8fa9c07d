#include <lockstep/kernels/calls/cross_entropy.h>
#include <lockstep/kernels/cuda/exponential_sum.cuh>
#include <lockstep/kernels/cuda/row_reader.cuh>

namespace lockstep::kernels {
namespace cuda {
namespace {

/// The shares of the classes, without the label's own.
template <class C>
struct Spread {
  const CrossEntropy& call;
  C confidence = static_cast<C>(1 - call.smoothing);
  C even = static_cast<C>(call.smoothing / static_cast<double>(call.classes.size));

  template <int N>
  LOCKSTEP_KERNEL_CODE Pack<C, N> at(int64_t row, int64_t first) const {
    const int64_t classes = call.classes.size;
    auto shares = RowReader<C, N>{call.probabilities, row * classes, classes}.at(first, 0);
    const auto weight = RowReader<C, N>{call.is_spread() ? call.weight : nullptr, 0, classes}.at(first, 1);
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) shares[k] = (shares[k] * confidence + even) * weight[k];
    return shares;
  }
};

// A vocabulary's rows are too long to stay in the L1 cache, so a team reads its row just once, unless the
// target is spread over it. Each member reads only its own packs, which it may then overwrite.
template <class T, int N>
LOCKSTEP_KERNEL_CODE RowStatistics<Compute<T>> measure_row(const CrossEntropy& call, const Team& team,
                                                           int64_t row) {
  using C = Compute<T>;
  const int64_t classes = call.classes.size;
  const RowReader<T, N> logits{call.logits, row * call.row_stride, classes};
  const auto label = call.label<C>(row);
  RowStatistics<C> statistics{};
  C loss = 0;
  if (label.counts) {
    ExponentialSum<C> total;
    C own_logit = 0;
    for (int64_t i = team.lane() * N; i < classes; i += team.size() * N) {
      const auto x = logits.at(i, -INFINITY);
      total.add(x);
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) own_logit = i + k == label.index ? x[k] : own_logit;
    }
    total.merge(team);
    statistics = {total.largest, std::log(total.sum), label.share};
    if (label.index >= 0) loss = 0 - label.share * statistics.log_probability(team.sum(own_logit));
  }
  if (label.counts && call.is_spread()) {
    C spread_loss = 0;
    C total_share = 0;
    for (int64_t i = team.lane() * N; i < classes; i += team.size() * N) {
      const auto x = logits.at(i, 0);
      const auto shares = Spread<C>{call}.template at<N>(row, i);
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) {
        spread_loss -= i + k < classes ? shares[k] * statistics.log_probability(x[k]) : 0;
        total_share += i + k < classes ? shares[k] : 0;
      }
    }
    loss += team.sum(spread_loss);
    statistics.total_share += team.sum(total_share);
  }
  if (team.lane() == 0) {
    static_cast<RowStatistics<C>*>(call.statistics)[row] = statistics;
    static_cast<C*>(call.losses)[row] = loss;
    static_cast<C*>(call.label_weights)[row] = label.weight;
  }
  return statistics;
}

template <class T, int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock, 2) cross_entropy_kernel(CrossEntropy call, int size) {
  const Team team(size);
  for (int64_t row = team.index(); row < call.rows; row += team.count()) measure_row<T, N>(call, team, row);
}

void cross_entropy(const CrossEntropy& call, const Stream& stream) {
  const bool packed = aligned(call.logits, call.probabilities, call.weight);
  // Rows that the gradient would pad are long enough to be read in packs wherever they start.
  const int64_t padded = CrossEntropyGrad::padded_stride(call.classes.size, call.dtype, stream.device());
  visit_rows(call.dtype, padded, packed, [&]<class T, int N>(T, Width<N>) {
    const int size = team_size(call.classes.size / N);
    launch<cross_entropy_kernel<T, N>>(grid_of_teams(stream, call.rows, size), stream, call, size);
  });
}

// One read and one write, in the logits' own type.
template <class T, int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock, 2) cross_entropy_grad_kernel(CrossEntropyGrad call, int size) {
  using C = Compute<T>;
  const CrossEntropy& forward = call.forward;
  const Team team(size);
  const Spread<C> spread{forward};
  const int64_t classes = forward.classes.size;
  for (int64_t row = team.index(); row < forward.rows; row += team.count()) {
    const auto statistics = call.runs_forward ? measure_row<T, N>(forward, team, row)
                                              : static_cast<const RowStatistics<C>*>(forward.statistics)[row];
    const auto label = forward.label<C>(row);
    const C g = static_cast<C>(call.factor) * load_pack_or<C, 1>(call.dlosses, row, 1)[0];
    const RowReader<T, N> logits{label.counts ? forward.logits : nullptr, row * forward.row_stride, classes};
    for (int64_t i = team.lane() * N; i < classes; i += size * N) {
      auto x = logits.at(i, 0);
      if (label.counts) {
        const auto shares = spread.template at<N>(row, i);
        LOCKSTEP_UNROLL
        for (int k = 0; k < N; ++k) {
          const C share = shares[k] + (i + k == label.index ? label.share : 0);
          const C slope = g * (std::exp(statistics.log_probability(x[k])) * statistics.total_share - share);
          x[k] = i + k < classes ? slope : 0;
        }
      }
      store_pack<T>(call.dlogits, row * call.row_stride + i, x);
    }
  }
}

void cross_entropy_grad(const CrossEntropyGrad& call, const Stream& stream) {
  const CrossEntropy& forward = call.forward;
  const bool packed = aligned(forward.logits, forward.probabilities, forward.weight, call.dlogits);
  visit_rows(forward.dtype, call.row_stride, packed, [&]<class T, int N>(T, Width<N>) {
    const int size = team_size(forward.classes.size / N);
    launch<cross_entropy_grad_kernel<T, N>>(grid_of_teams(stream, forward.rows, size), stream, call, size);
  });
}

}  // namespace
}  // namespace cuda

void CrossEntropy::on_cuda(cuda::Stream& stream) const { cuda::cross_entropy(*this, stream); }
void CrossEntropyGrad::on_cuda(cuda::Stream& stream) const { cuda::cross_entropy_grad(*this, stream); }

}  // namespace lockstep::kernels
