#include <algorithm>

#include <lockstep/kernels/calls/copy_pieces.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/parallel.h>

namespace lockstep::kernels {

void CopyPieces::on_cpu() const {
  if (chunks == 0) return;
  cpu::visit_real(dtype, [&]<class T>(T) {
    cpu::parallel_for(chunks, find(0).size, [&](int64_t begin, int64_t end) {
      for (int64_t number = begin; number < end; ++number) {
        const Chunk chunk = find(number);
        const CopiedPiece& piece = pieces[chunk.slot];
        const T* from = static_cast<const T*>(piece.from) + chunk.begin;
        std::copy_n(from, chunk.size, static_cast<T*>(piece.to) + chunk.begin);
        if (piece.half_copy == nullptr) continue;
        const DType half = piece.is_bf16 != 0 ? DType::BF16 : DType::F16;
        cpu::store_tile(advance(piece.half_copy, half, chunk.begin), half, {.columns = chunk.size}, from);
      }
    });
  });
}

}  // namespace lockstep::kernels
