#include <lockstep/kernels/calls/for_each.h>
#include <lockstep/kernels/calls/indexing.h>
#include <lockstep/kernels/calls/random.h>
#include <lockstep/kernels/calls/resample.h>
#include <lockstep/kernels/calls/scan.h>
#include <lockstep/kernels/calls/settle.h>
#include <lockstep/kernels/cuda/launch.cuh>
#include <lockstep/kernels/cuda/unfold.h>

namespace lockstep::kernels {
namespace cuda {
namespace {

// Neighbouring threads take neighbouring items, which bodies number so that their writes coalesce.
template <class Body>
LOCKSTEP_KERNEL __launch_bounds__(kBlock) for_each_kernel(ForEach<Body> call) {
  for (int64_t i = thread_index(); i < call.count; i += thread_count()) call.body(i);
}

}  // namespace
}  // namespace cuda

template <class Body>
void ForEach<Body>::on_cuda(cuda::Stream& stream) const {
  if (count > 0) cuda::launch<cuda::for_each_kernel<Body>>(cuda::grid_for(stream, count), stream, *this);
}

template void ForEach<Gather>::on_cuda(cuda::Stream&) const;
template void ForEach<ScatterAdd>::on_cuda(cuda::Stream&) const;
template void ForEach<ScatterRows>::on_cuda(cuda::Stream&) const;
template void ForEach<Scan>::on_cuda(cuda::Stream&) const;
template void ForEach<Resample>::on_cuda(cuda::Stream&) const;
template void ForEach<Iota>::on_cuda(cuda::Stream&) const;
template void ForEach<RandomFill>::on_cuda(cuda::Stream&) const;
template void ForEach<RandomAdvance>::on_cuda(cuda::Stream&) const;
template void ForEach<SettleScale>::on_cuda(cuda::Stream&) const;
template void ForEach<cuda::Unfold>::on_cuda(cuda::Stream&) const;
template void ForEach<cuda::Fold>::on_cuda(cuda::Stream&) const;

void Resample::on_cuda(cuda::Stream& stream) const {
  ForEach<Resample>{outer * to * inner, *this}.on_cuda(stream);
}

}  // namespace lockstep::kernels
