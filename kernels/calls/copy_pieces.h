#pragma once

// Copies many arrays in one launch. A sharded optimizer packs its pieces of the weights with it, and unpacks
// those of the other ranks. All pointers lead to device memory.

#include <lockstep/kernels/calls/update_formulas.h>

namespace lockstep::kernels {

/// Contiguous arrays that do not overlap.
struct CopiedPiece {
  void* to = nullptr;
  const void* from = nullptr;
  void* half_copy = nullptr;  ///< optional: gets the same values in 16 bits
  int64_t numel = 0;
  int64_t first_chunk = 0;
  int64_t is_bf16 = 0;  ///< or else `half_copy` is f16; this wide because a table's rows may have no padding
};

struct CopyPieces {
  const CopiedPiece* pieces = nullptr;
  int64_t size = 0;
  int64_t chunks = 0;
  DType dtype = DType::F32;  ///< f32 or f64

  /// Its `slot` is the number of a piece.
  LOCKSTEP_HD Chunk find(int64_t chunk) const {
    const int64_t piece = find_owner(pieces, size, &CopiedPiece::first_chunk, chunk);
    const int64_t begin = (chunk - pieces[piece].first_chunk) * kChunk;
    const int64_t rest = pieces[piece].numel - begin;
    return {piece, begin, rest < kChunk ? rest : kChunk};
  }

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
