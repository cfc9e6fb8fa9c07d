#include <lockstep/kernels/calls/for_each.h>
#include <lockstep/kernels/calls/indexing.h>
#include <lockstep/kernels/calls/random.h>
#include <lockstep/kernels/calls/scan.h>
#include <lockstep/kernels/calls/settle.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/random.h>

namespace lockstep::kernels {

template <class Body>
void ForEach<Body>::on_cpu() const {
  if constexpr (std::is_same_v<Body, RandomFill>) {
    if (body.per_item() == 4) return cpu::fill_with_floats(body);
  }
  int64_t cost = 16;  // an item does its own index arithmetic
  if constexpr (std::is_same_v<Body, ScatterAdd>) cost *= body.length;
  if constexpr (std::is_same_v<Body, Scan>) cost = 4 * body.chunk;
  cpu::parallel_for(count, cost, [this](int64_t begin, int64_t end) {
    const Body local = body;  // which the items' stores cannot alias
    for (int64_t i = begin; i < end; ++i) local(i);
  });
}

template void ForEach<Gather>::on_cpu() const;
template void ForEach<ScatterAdd>::on_cpu() const;
template void ForEach<ScatterRows>::on_cpu() const;
template void ForEach<Scan>::on_cpu() const;
template void ForEach<Iota>::on_cpu() const;
template void ForEach<RandomFill>::on_cpu() const;
template void ForEach<RandomAdvance>::on_cpu() const;
template void ForEach<SettleScale>::on_cpu() const;

}  // namespace lockstep::kernels
