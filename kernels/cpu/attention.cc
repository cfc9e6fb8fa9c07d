#include <algorithm>

#include <lockstep/kernels/calls/attention.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/dropout.h>
#include <lockstep/kernels/cpu/exponential.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/sum.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

constexpr int64_t kCostOfWeight = 6;

template <class T>
void softmax_row(const AttentionSoftmax& call, int64_t row, T* __restrict y, T* dropped) {
  const T* scores = static_cast<const T*>(call.scores) + row * call.keys;
  const int64_t n = call.visible(row);
  int64_t starts[4];
  call.rows.locate(row, starts);
  const auto scale = static_cast<T>(call.scale);
  for (int64_t i = 0; i < n; ++i) y[i] = scores[i] * scale;
  for (const int a : {0, 1}) {
    if (call.addends[a] == nullptr) continue;
    const T* addend = static_cast<const T*>(call.addends[a]) + starts[a];
    for (int64_t i = 0; i < n; ++i) y[i] += addend[i];
  }
  if (call.allowed != nullptr) {
    const uint8_t* allowed = call.allowed + starts[AttentionSoftmax::kAllowed];
#pragma omp simd
    for (int64_t i = 0; i < n; ++i) {
      const T logit = y[i];
      y[i] = allowed[i] != 0 ? logit : -INFINITY;
    }
  }
  const T shift = shift_for(largest_of<T>(-INFINITY, y, n));
  const auto total = static_cast<T>(sum_of(n, [=](int64_t i) { return y[i] = softmax_exp(y[i] - shift); }));
  const T inverse = total == 0 ? 0 : 1 / total;
  for (int64_t i = 0; i < n; ++i) y[i] *= inverse;
  std::fill(y + n, y + call.keys, T{0});
  if (dropped != nullptr)
    drop(call.dropout, call.dropout_start + starts[AttentionSoftmax::kDropout], y, dropped, call.keys);
}

template <class T>
void attention_softmax(const AttentionSoftmax& call) {
  const int64_t keys = call.keys;
  const int64_t numel = call.rows.numel * keys;
  const Widened<T> weights(call.weights, call.dtype, numel);
  const Widened<T> dropped(call.dropped, call.dtype, numel);
  parallel_for(call.rows.numel, keys * kCostOfWeight, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      softmax_row(call, row, weights.data() + row * keys,
                  call.dropped != nullptr ? dropped.data() + row * keys : nullptr);
  });
  weights.commit();
  dropped.commit();
}

template <class T>
void attention_softmax_grad(const AttentionSoftmaxGrad& call) {
  const int64_t keys = call.keys;
  const int64_t numel = call.rows * keys;
  const auto weights = Widened<T>::input(call.weights, call.dtype, numel);
  const auto dropped = Widened<T>::input(call.dropped, call.dtype, numel);
  const Widened<T> dscores(call.dscores, call.dtype, numel);
  parallel_for(call.rows, 2 * keys, [&](int64_t begin, int64_t end) {
    const auto scale = static_cast<T>(call.scale);
    for (int64_t at = begin * keys; at < end * keys; at += keys) {
      const T* weight = weights.data() + at;
      const T* y = dropped.data() + at;
      const T* dy = static_cast<const T*>(call.dy) + at;
      const double mass = sum_of(keys, [=](int64_t i) { return weight[i]; });
      const auto total =
          static_cast<T>(mass == 0 ? 0 : sum_of(keys, [=](int64_t i) { return dy[i] * y[i]; }) / mass);
      const auto write = [=](T* out, T factor) {
#pragma omp simd
        for (int64_t i = 0; i < keys; ++i) out[i] = (dy[i] * y[i] - weight[i] * total) * factor;
      };
      write(dscores.data() + at, scale);
      if (call.daddends != nullptr) write(static_cast<T*>(call.daddends) + at, 1);
    }
  });
  dscores.commit();
}

}  // namespace
}  // namespace cpu

void AttentionSoftmax::on_cpu() const {
  cpu::visit_real(dtype, [&]<class T>(T) { cpu::attention_softmax<T>(*this); });
}

void AttentionSoftmaxGrad::on_cpu() const {
  cpu::visit_real(dtype, [&]<class T>(T) { cpu::attention_softmax_grad<T>(*this); });
}

}  // namespace lockstep::kernels
