#include <lockstep/kernels/calls/copy_pieces.h>
#include <lockstep/kernels/cuda/pack.cuh>
#include <lockstep/kernels/cuda/team.cuh>

namespace lockstep::kernels {
namespace cuda {
namespace {

template <class To, class T>
LOCKSTEP_KERNEL_CODE void convert_chunk(void* to, const void* from, const Chunk& chunk) {
  const auto copy = [&]<int N>(Width<N>, int64_t i) {
    // Indexed as an array of packs. With an offset in elements, nvcc stores this one an element at a time.
    auto* packs = reinterpret_cast<Pack<To, N>*>(static_cast<To*>(to) + chunk.begin);
    Pack<To, N> pack;
    store_pack<To>(&pack, 0, load_pack<T, N>(from, chunk.begin + i));
    packs[i / N] = pack;
  };
  for_each_pack<kPackWidth<T>>(threadIdx.x, kBlock, chunk.size, aligned(to, from), copy);
}

// The second loop reads the chunk from the cache.
template <class T>
LOCKSTEP_KERNEL_CODE void copy_chunk(const CopiedPiece& piece, const Chunk& chunk) {
  convert_chunk<T, T>(piece.to, piece.from, chunk);
  if (piece.half_copy == nullptr) return;
  piece.is_bf16 != 0 ? convert_chunk<BFloat16, T>(piece.half_copy, piece.from, chunk)
                     : convert_chunk<Half, T>(piece.half_copy, piece.from, chunk);
}

// Reads 4 bytes per element and writes 4 or 6. Chunks differ in size, so each gets a block of its own and the
// hardware balances them.
LOCKSTEP_KERNEL __launch_bounds__(kBlock) copy_pieces_kernel(CopyPieces call) {
  for (int64_t c = blockIdx.x; c < call.chunks; c += gridDim.x) {
    const Chunk chunk = call.find(c);
    const CopiedPiece piece = call.pieces[chunk.slot];
    call.dtype == DType::F64 ? copy_chunk<double>(piece, chunk) : copy_chunk<float>(piece, chunk);
  }
}

void copy_pieces(const CopyPieces& call, const Stream& stream) {
  const Grid grid{.blocks = std::min<int64_t>(call.chunks, 1 << 20), .threads = kBlock};
  if (call.chunks > 0) launch<copy_pieces_kernel>(grid, stream, call);
}

}  // namespace
}  // namespace cuda

void CopyPieces::on_cuda(cuda::Stream& stream) const { cuda::copy_pieces(*this, stream); }

}  // namespace lockstep::kernels
