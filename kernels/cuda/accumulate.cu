#include <algorithm>

#include <lockstep/kernels/calls/accumulate_many.h>
#include <lockstep/kernels/calls/update_formulas.h>
#include <lockstep/kernels/cuda/launch.cuh>
#include <lockstep/kernels/cuda/pack.cuh>

namespace lockstep::kernels {
namespace cuda {
namespace {

// Widening, unscaling and weighting ride on the one pass that the sum needs anyway. The first write after
// `zero_grad` does not read the gradient at all.
template <class T>
LOCKSTEP_KERNEL __launch_bounds__(kBlock) accumulate_kernel(Accumulate call, bool packed) {
  using C = Compute<T>;
  const C factor = accumulation_factor<C>(call);
  const auto add = [&]<int N>(Width<N>, int64_t offset) {
    const auto incoming = load_pack<T, N>(call.incoming, offset);
    auto grad = load_pack_or<C, N>(call.overwrite ? nullptr : call.grad, offset, 0);
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) grad[k] += weighted(incoming[k], factor);
    store_pack<C>(call.grad, offset, grad);
  };
  for_each_pack<kPackWidth<T>>(thread_index(), thread_count(), call.numel, packed, add);
}

void accumulate(const Accumulate& call, const Stream& stream) {
  if (call.numel == 0) return;
  const bool packed = aligned(call.grad, call.incoming);
  visit_floating(call.incoming_dtype, [&]<class T>(T) {
    launch<accumulate_kernel<T>>(grid_for(stream, ceil_div(call.numel, packed ? kPackWidth<T> : 1)), stream,
                                 call, packed);
  });
}

constexpr int kPerThread = 4;
constexpr int kPerBlock = kPerThread * kBlock;

struct Items {
  int count;
  Accumulate calls[AccumulateMany::kMaxItems];
  int first_blocks[AccumulateMany::kMaxItems];
};

// The table travels as the kernel's argument, so nothing is uploaded. Items of one gradient share their
// blocks, and so each element has one thread, which takes them in order.
LOCKSTEP_KERNEL __launch_bounds__(kBlock) accumulate_many_kernel(Items items) {
  for (int i = 0; i < items.count; ++i) {
    const int64_t first = (int64_t{blockIdx.x} - items.first_blocks[i]) * kPerBlock + threadIdx.x;
    if (first < 0 || first >= items.calls[i].numel) continue;
    const Accumulate call = items.calls[i];
    const auto factor = accumulation_factor<float>(call);
    auto* grad = static_cast<float*>(call.grad);
    // All loads come before the first store, which they would otherwise wait for.
    float sums[kPerThread] = {};
    LOCKSTEP_UNROLL
    for (int k = 0; k < kPerThread; ++k) {
      const int64_t at = first + int64_t{k} * kBlock;
      if (at < call.numel)
        sums[k] = (call.overwrite ? 0 : grad[at]) +
                  weighted(load_narrow<1>(call.incoming, call.incoming_dtype, at)[0], factor);
    }
    LOCKSTEP_UNROLL
    for (int k = 0; k < kPerThread; ++k) {
      if (const int64_t at = first + int64_t{k} * kBlock; at < call.numel) grad[at] = sums[k];
    }
  }
}

void accumulate_many(std::span<const Accumulate> calls, const Stream& stream) {
  Items items{};
  int blocks = 0;
  for (const Accumulate& call : calls) {
    const auto first_use = std::ranges::find(calls, call.grad, &Accumulate::grad) - calls.begin();
    const bool is_new = first_use == items.count;
    items.first_blocks[items.count] = is_new ? blocks : items.first_blocks[first_use];
    items.calls[items.count++] = call;
    if (is_new) blocks += static_cast<int>(ceil_div(call.numel, kPerBlock));
  }
  launch<accumulate_many_kernel>({.blocks = blocks, .threads = kBlock}, stream, items);
}

}  // namespace
}  // namespace cuda

void Accumulate::on_cuda(cuda::Stream& stream) const { cuda::accumulate(*this, stream); }
void AccumulateMany::on_cuda(cuda::Stream& stream) const { cuda::accumulate_many(items, stream); }

}  // namespace lockstep::kernels
