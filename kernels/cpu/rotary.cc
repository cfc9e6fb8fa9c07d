#include <vector>

#include <lockstep/kernels/calls/rotary.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/parallel.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

template <class T>
void rotate_rows(const Rotary& call, int64_t begin, int64_t end) {
  std::vector<T> room(call.width);
  T* x = room.data();
  const T sign = call.backwards ? -1 : 1;
  const int64_t pairs = call.pairs;
  for (int64_t row = begin; row < end; ++row) {
    int64_t starts[3];
    call.rows.locate(row, starts);
    load_tile(x, advance(call.x, call.dtype, starts[Rotary::kX]), call.dtype, {.columns = call.width});
    const T* cos = static_cast<const T*>(call.cos) + starts[Rotary::kAngles];
    const T* sin = static_cast<const T*>(call.sin) + starts[Rotary::kAngles];
    if (call.interleaved) {  // NOLINT(bugprone-branch-clone): it cannot see into OpenMP's loops
#pragma omp simd
      for (int64_t i = 0; i < pairs; ++i) Rotary::rotate(x[2 * i], x[2 * i + 1], cos[i], sign * sin[i]);
    } else {
#pragma omp simd
      for (int64_t i = 0; i < pairs; ++i) Rotary::rotate(x[i], x[pairs + i], cos[i], sign * sin[i]);
    }
    store_tile(advance(call.y, call.dtype, starts[Rotary::kY]), call.dtype, {.columns = call.width}, x);
  }
}

}  // namespace
}  // namespace cpu

void Rotary::on_cpu() const {
  cpu::visit_real(dtype, [&]<class T>(T) {
    cpu::parallel_for(rows.numel, 2 * width,
                      [&](int64_t begin, int64_t end) { cpu::rotate_rows<T>(*this, begin, end); });
  });
}

}  // namespace lockstep::kernels
