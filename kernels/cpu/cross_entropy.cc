// Rows are widened a tile at a time, so 16-bit logits never have an fp32 copy.

#include <algorithm>

#include <lockstep/kernels/calls/cross_entropy.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/exponential.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/sum.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

constexpr int64_t kTile = 2048;
constexpr int64_t kCostOfExp = 4;

/// Calls `visit(first class, logits, count)` on each tile of a row.
template <class T, class Visit>
void for_each_tile(const CrossEntropy& call, int64_t row, const Visit& visit) {
  alignas(64) T scratch[kTile];
  for (int64_t first = 0; first < call.classes.size; first += kTile) {
    const int64_t n = std::min(kTile, call.classes.size - first);
    const void* stored = advance(call.logits, call.dtype, row * call.row_stride + first);
    visit(first, view_tile(scratch, stored, call.dtype, {.columns = n}), n);
  }
}

/// The shares of a tile, without the label's own.
template <class T>
void spread(const CrossEntropy& call, int64_t row, int64_t first, int64_t n, T* __restrict shares) {
  std::fill_n(shares, n, static_cast<T>(call.smoothing / static_cast<double>(call.classes.size)));
  if (call.probabilities != nullptr) {
    const T* target = static_cast<const T*>(call.probabilities) + row * call.classes.size + first;
    const auto confidence = static_cast<T>(1 - call.smoothing);
    for (int64_t i = 0; i < n; ++i) shares[i] += confidence * target[i];
  }
  if (call.weight == nullptr) return;
  const T* weight = static_cast<const T*>(call.weight) + first;
  for (int64_t i = 0; i < n; ++i) shares[i] *= weight[i];
}

/// Reads the row once, rescaling the sum whenever a tile raises the maximum.
template <class T>
RowStatistics<T> measure(const CrossEntropy& call, int64_t row) {
  T largest = -INFINITY;
  double sum = 0;
  for_each_tile<T>(call, row, [&](int64_t /*first*/, const T* x, int64_t n) {
    const T before = std::exchange(largest, largest_of(largest, x, n));
    const T shift = shift_for(largest);
    sum = sum * std::exp(double{before} - shift) +
          sum_of(n, [=](int64_t i) { return softmax_exp(x[i] - shift); });
  });
  return {.largest = largest, .log_sum = static_cast<T>(std::log(sum)), .total_share = 0};
}

template <class T>
void forward_row(const CrossEntropy& call, int64_t row) {
  const auto label = call.label<T>(row);
  RowStatistics<T> statistics{};
  double loss = 0;
  double total_share = label.share;
  if (label.counts) statistics = measure<T>(call, row);
  if (label.index >= 0) {
    const T logit = load<T>(call.logits, call.dtype, row * call.row_stride + label.index);
    loss -= label.share * statistics.log_probability(logit);
  }
  if (label.counts && call.is_spread()) {
    for_each_tile<T>(call, row, [&](int64_t first, const T* x, int64_t n) {
      alignas(64) T shares[kTile];
      spread(call, row, first, n, shares);
      loss -= sum_of(n, [&](int64_t i) { return shares[i] * statistics.log_probability(x[i]); });
      total_share += sum_of(n, [&](int64_t i) { return shares[i]; });
    });
  }
  statistics.total_share = static_cast<T>(total_share);
  static_cast<RowStatistics<T>*>(call.statistics)[row] = statistics;
  static_cast<T*>(call.losses)[row] = static_cast<T>(loss);
  static_cast<T*>(call.label_weights)[row] = label.weight;
}

template <class T>
void backward_row(const CrossEntropyGrad& call, int64_t row) {
  const CrossEntropy& forward = call.forward;
  if (call.runs_forward) forward_row<T>(forward, row);
  const DType dtype = forward.dtype;
  void* out = advance(call.dlogits, dtype, row * call.row_stride);
  const auto label = forward.label<T>(row);
  if (!label.counts) return runtime().zero(out, forward.classes.size * element_size(dtype));
  const RowStatistics<T> statistics = static_cast<const RowStatistics<T>*>(forward.statistics)[row];
  const T g =
      static_cast<T>(call.factor) * (call.dlosses != nullptr ? static_cast<const T*>(call.dlosses)[row] : 1);
  const auto pull = [statistics](T logit) {
    return softmax_exp(statistics.log_probability(logit)) * statistics.total_share;
  };
  for_each_tile<T>(forward, row, [&](int64_t first, const T* x, int64_t n) {
    alignas(64) T shares[kTile];
    if (forward.is_spread()) {
      spread(forward, row, first, n, shares);
    } else {
      std::fill_n(shares, n, T{0});
    }
    if (label.index >= first && label.index < first + n) shares[label.index - first] += label.share;
    const bool direct = dtype == kComputeDType<T>;
    T* dx = direct ? static_cast<T*>(out) + first : shares;
#pragma omp simd
    for (int64_t i = 0; i < n; ++i) dx[i] = g * (pull(x[i]) - shares[i]);
    if (!direct) store_tile(advance(out, dtype, first), dtype, {.columns = n}, dx);
  });
}

}  // namespace
}  // namespace cpu

void CrossEntropy::on_cpu() const {
  cpu::visit_real(dtype, [&]<class T>(T) {
    cpu::parallel_for(rows, classes.size * cpu::kCostOfExp, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) cpu::forward_row<T>(*this, row);
    });
  });
}

void CrossEntropyGrad::on_cpu() const {
  cpu::visit_real(forward.dtype, [&]<class T>(T) {
    cpu::parallel_for(forward.rows, forward.classes.size * cpu::kCostOfExp, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) cpu::backward_row<T>(*this, row);
    });
  });
}

}  // namespace lockstep::kernels
