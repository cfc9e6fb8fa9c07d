#include <algorithm>

#include <lockstep/kernels/calls/resample.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/parallel.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

template <class T>
void resample_row(const Resample& call, int64_t row, const T* __restrict in, T* __restrict out) {
  const int64_t inner = call.inner;
  if (inner == 1) {
    T total = 0;
    for (int64_t term = call.starts[row]; term < call.starts[row + 1]; ++term)
      total += static_cast<T>(call.weights[term]) * in[call.positions[term]];
    *out = total;
    return;
  }
  std::fill_n(out, inner, T{0});
  for (int64_t term = call.starts[row]; term < call.starts[row + 1]; ++term) {
    const auto weight = static_cast<T>(call.weights[term]);
    const T* source = in + call.positions[term] * inner;
    for (int64_t i = 0; i < inner; ++i) out[i] += weight * source[i];
  }
}

}  // namespace
}  // namespace cpu

void Resample::on_cpu() const {
  cpu::visit_real(in_dtype, [&]<class T>(T) {
    const auto input = cpu::Widened<T>::input(in, in_dtype, outer * from * inner);
    const cpu::Widened<T> output(out, out_dtype, outer * to * inner);
    cpu::parallel_for(outer * to, 2 * inner, [&](int64_t begin, int64_t end) {
      const T* matrix = input.data() + begin / to * from * inner;
      for (int64_t at = begin, row = begin % to; at < end; ++at) {
        cpu::resample_row(*this, row, matrix, output.data() + at * inner);
        if (++row < to) continue;
        row = 0;
        matrix += from * inner;
      }
    });
    output.commit();
  });
}

}  // namespace lockstep::kernels
