// The optimizer's step. A block takes one chunk at a time, and finds its tensor in the table on the device,
// so the number of launches does not depend on the number of tensors. Chunks start on a pack.

#include <lockstep/kernels/calls/settle.h>
#include <lockstep/kernels/cuda/pack.cuh>
#include <lockstep/kernels/cuda/team.cuh>

namespace lockstep::kernels {
namespace cuda {
namespace {

constexpr Grid kOneBlock{.blocks = 1, .threads = kBlock};

// Chunks differ in size, so each gets a block of its own and the hardware balances them.
Grid grid_of_chunks(const SlotTable& table) {
  return {.blocks = std::min<int64_t>(table.chunks, 1 << 20), .threads = kBlock};
}

template <class T>
LOCKSTEP_KERNEL_CODE SumOfSquares sum_squares(const Team& team, const Slot& slot, const Chunk& chunk) {
  SumOfSquares sum{};
  const auto add = [&]<int N>(Width<N>, int64_t i) {
    const auto grad = load_pack<T, N>(slot.grad, chunk.begin + i);
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) sum.add(grad[k]);
  };
  for_each_pack<kPackWidth<T>>(team.lane(), team.size(), chunk.size, aligned(slot.grad), add);
  return sum;
}

// Reads 4 bytes per parameter. Each chunk's norm has its own place, so no atomics disturb the order of the
// sum. A small tensor is left to part of one warp, which needs no barrier.
LOCKSTEP_KERNEL __launch_bounds__(kBlock) chunk_norms_kernel(SlotTable table) {
  for (int64_t c = blockIdx.x; c < table.chunks; c += gridDim.x) {
    const Chunk chunk = find_chunk(table, c);
    const int wanted = team_size(chunk.size / kPackWidth<float>);
    const Team team(wanted <= kWarp ? wanted : kBlock);
    if (static_cast<int>(threadIdx.x) >= team.size()) continue;
    const Slot slot = table.slots[chunk.slot];
    const SumOfSquares sum = team.sum(slot.dtype == DType::F64 ? sum_squares<double>(team, slot, chunk)
                                                               : sum_squares<float>(team, slot, chunk));
    if (team.lane() != 0) continue;
    table.chunk_norms[c] = true_norm(sum.root(), slot);
  }
}

void chunk_norms(const SlotTable& table, const Stream& stream) {
  if (table.chunks > 0) launch<chunk_norms_kernel>(grid_of_chunks(table), stream, table);
}

// One block, because its stages need barriers between them, and it reads just one number per chunk.
LOCKSTEP_KERNEL __launch_bounds__(kBlock) settle_kernel(Settle call) { settle_step(Team(kBlock), call); }

void settle(const Settle& call, const Stream& stream) { launch<settle_kernel>(kOneBlock, stream, call); }

template <int Moments, class T>
LOCKSTEP_KERNEL_CODE void update_chunk(const Slot& slot, const Chunk& chunk,
                                       const Coefficients<T>& coefficients) {
  const auto update = [&]<int N>(Width<N>, int64_t i) {
    const int64_t offset = chunk.begin + i;
    const auto grad = load_pack<T, N>(slot.grad, offset);
    auto weight = load_pack<T, N>(slot.weight, offset);
    Pack<T, N> first{};
    Pack<T, N> second{};
    if constexpr (Moments >= 1) first = load_pack<T, N>(slot.first_moment, offset);
    if constexpr (Moments == 2) second = load_pack<T, N>(slot.second_moment, offset);
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k)
      update_element<Moments>(coefficients, grad[k], weight[k], first[k], second[k]);
    store_pack<T>(slot.weight, offset, weight);
    if constexpr (Moments >= 1) store_pack<T>(slot.first_moment, offset, first);
    if constexpr (Moments == 2) store_pack<T>(slot.second_moment, offset, second);
    if (slot.copy == nullptr) return;
    slot.copy_dtype == DType::F16 ? store_pack<Half>(slot.copy, offset, weight)
                                  : store_pack<BFloat16>(slot.copy, offset, weight);
  };
  const bool packed = aligned(slot.weight, slot.grad, slot.first_moment, slot.second_moment, slot.copy);
  for_each_pack<kPackWidth<T>>(threadIdx.x, kBlock, chunk.size, packed, update);
}

template <class T>
LOCKSTEP_KERNEL_CODE void update_by_rule(const Slot& slot, const Chunk& chunk,
                                         const Coefficients<T>& coefficients) {
  if (slot.second_moment != nullptr) return update_chunk<2>(slot, chunk, coefficients);
  if (slot.first_moment != nullptr) return update_chunk<1>(slot, chunk, coefficients);
  update_chunk<0>(slot, chunk, coefficients);
}

// For Adam, reads 16 bytes per parameter and writes 14. A thread issues all four of its 16-byte loads before
// its first store, which keeps enough in flight to cover the latency of memory. Left to itself, ptxas spills
// registers to fit a third block on a multiprocessor.
LOCKSTEP_KERNEL __launch_bounds__(kBlock, 2) apply_update_kernel(ApplyUpdate call, int split_bits) {
  for (int64_t piece = blockIdx.x; piece < call.table.chunks << split_bits; piece += gridDim.x) {
    Chunk chunk = find_chunk(call.table, piece >> split_bits);
    const int64_t skipped = (piece & ((1 << split_bits) - 1)) * (kChunk >> split_bits);
    chunk.begin += skipped;
    chunk.size = std::min(chunk.size - skipped, kChunk >> split_bits);
    const Coefficients<double>& coefficients = call.coefficients[chunk.slot];
    if (!coefficients.active || threadIdx.x >= chunk.size) continue;
    const Slot slot = call.table.slots[chunk.slot];
    slot.dtype == DType::F64 ? update_by_rule(slot, chunk, narrow<double>(coefficients))
                             : update_by_rule(slot, chunk, narrow<float>(coefficients));
  }
}

// A small model has too few chunks to fill the device, so they are split, down to one pack per thread.
void apply_update(const ApplyUpdate& call, const Stream& stream) {
  if (call.table.chunks == 0) return;
  Grid grid = grid_of_chunks(call.table);
  int split_bits = 0;
  for (; grid.blocks < 4 * stream.multiprocessors() && kChunk >> split_bits > kBlock * kPackWidth<float>;
       ++split_bits)
    grid.blocks *= 2;
  launch<apply_update_kernel>(grid, stream, call, split_bits);
}

LOCKSTEP_KERNEL __launch_bounds__(kBlock) settle_clip_kernel(Clip call) { settle_clip(Team(kBlock), call); }

template <class T>
LOCKSTEP_KERNEL_CODE void scale_chunk(void* data, const Chunk& chunk, T factor) {
  const auto scale = [&]<int N>(Width<N>, int64_t i) {
    auto grad = load_pack<T, N>(data, chunk.begin + i);
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) grad[k] *= factor;
    store_pack<T>(data, chunk.begin + i, grad);
  };
  for_each_pack<kPackWidth<T>>(threadIdx.x, kBlock, chunk.size, aligned(data), scale);
}

// The host does not know the factor, so this always starts, and touches no gradient when none is clipped.
LOCKSTEP_KERNEL __launch_bounds__(kBlock) scale_kernel(Clip call) {
  const double factor = *call.factor;
  if (factor == 1) return;
  for (int64_t c = blockIdx.x; c < call.table.chunks; c += gridDim.x) {
    const Chunk chunk = find_chunk(call.table, c);
    const Slot& slot = call.table.slots[chunk.slot];
    slot.dtype == DType::F64 ? scale_chunk(slot.grad, chunk, factor)
                             : scale_chunk(slot.grad, chunk, static_cast<float>(factor));
  }
}

void clip(const Clip& call, const Stream& stream) {
  launch<settle_clip_kernel>(kOneBlock, stream, call);
  if (call.table.chunks > 0) launch<scale_kernel>(grid_of_chunks(call.table), stream, call);
}

}  // namespace
}  // namespace cuda

void ChunkNorms::on_cuda(cuda::Stream& stream) const { cuda::chunk_norms(table, stream); }
void Settle::on_cuda(cuda::Stream& stream) const { cuda::settle(*this, stream); }
void ApplyUpdate::on_cuda(cuda::Stream& stream) const { cuda::apply_update(*this, stream); }
void Clip::on_cuda(cuda::Stream& stream) const { cuda::clip(*this, stream); }

}  // namespace lockstep::kernels
