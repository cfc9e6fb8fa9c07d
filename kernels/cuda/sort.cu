#include <utility>

#include <lockstep/kernels/calls/sort.h>
#include <lockstep/kernels/cuda/merge_sort.cuh>

namespace lockstep::kernels {
namespace cuda {
namespace {

// The first launch makes the keys, and the last, which has no `out`, writes only the positions that are kept.
LOCKSTEP_KERNEL __launch_bounds__(kBlock, 2)
    sort_kernel(Sort call, int64_t length, Sort::Key* in, Sort::Key* out) {
  for (int64_t item = thread_index(); item < call.lines * call.length; item += thread_count()) {
    const int64_t line = item / call.length;
    const int64_t first = line * call.length;
    const auto key = [&](int64_t i) { return length == 1 ? call.key(line, i) : in[first + i]; };
    const int64_t place = merged_place(item - first, call.length, length, key);
    if (out != nullptr) out[first + place] = key(item - first);
    if (out == nullptr && place < call.kept)
      call.indices[line * call.kept + place] = key(item - first).position;
  }
}

}  // namespace
}  // namespace cuda

void Sort::on_cuda(cuda::Stream& stream) const {
  Buffer in;
  Buffer out;
  for (int64_t stretch = 1; stretch == 1 || stretch < length; stretch *= cuda::kMergeWays) {
    const bool is_last = stretch * cuda::kMergeWays >= length;
    if (!is_last) out.reserve(stream.device(), lines * length * sizeof(Key));
    cuda::launch<cuda::sort_kernel>(cuda::grid_for(stream, lines * length), stream, *this, stretch,
                                    in.data<Key>(), is_last ? nullptr : out.data<Key>());
    std::swap(in, out);
  }
}

}  // namespace lockstep::kernels
