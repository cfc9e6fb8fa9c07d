#pragma once

// Gives every rank the whole of tensors of which each has only its own piece: the new weights after a sharded
// step, and at times gradients or optimizer state.
//
// The tensors lie anywhere in memory, and a transfer for each would be slow. So a rank packs its pieces into
// a staging array, the ranks complete that array, and each unpacks the others' pieces:
//
//   tensors   a: 0 0 0   b: 0 1 1   c: 1 1       (each element's owner)
//   staging   a a a b | b b c c                  (rank 0's pieces, then rank 1's)
//
// That is one round. Large tensors take several, so that the staging array stays small. CPU ranks on one
// machine need none: each packs into its block of shared memory, and the others unpack from there.

#include <deque>
#include <map>
#include <span>

#include <lockstep/core/autograd/sharding.h>
#include <lockstep/kernels/calls/copy_pieces.h>

namespace lockstep::detail {

class PieceGather {
 public:
  /// A contiguous f32 or f64 tensor with this rank's piece in place. It holds addresses and not tensors, so
  /// that planning for thousands of parameters does not visit each one's memory again.
  struct Part {
    void* whole = nullptr;
    int64_t numel = 0;
    DType dtype = DType::F32;
    Sharding sharding = {};
    size_t bucket = 0;  ///< only parts with the same number share a round, and they must have one dtype
    void* half_copy = nullptr;  ///< optional: gets the other ranks' pieces too
    DType half_dtype = DType::F16;

    static Part of(const Tensor& whole, Sharding sharding);
  };

  /// Gets all the memory that `run` needs, and returns the staging array, if there is one. The parts are
  /// alike on all ranks, and their memory outlives `run`.
  Tensor prepare(const ShardGroup& group, Device device, std::span<const Part> parts);
  /// Collective, with no wait for a GPU. It does not count as a write in the tensors' versions.
  void run(ShardGroup& group, const Tensor& staging) const;

  /// Both, for a single use.
  static void gather(ShardGroup& group, Device device, std::span<const Part> parts);

 private:
  struct OwnedPiece {
    const Part* part;
    Piece piece;
    int owner;
  };
  using PiecesByOwner = std::map<int, std::deque<OwnedPiece>>;

  struct Round {
    DType dtype;
    std::vector<OwnedPiece> pieces = {};  ///< only during `prepare`
    std::vector<int64_t> starts = {};     ///< in the staging array: of each rank's pieces, and then their end
    bool is_even = false;                 ///< all ranks have the same room, so one all-gather serves
    kernels::CopyPieces pack = {};
    kernels::CopyPieces unpack = {};
  };

  /// Takes as much from `waiting` as one round holds.
  Round plan_round(PiecesByOwner& waiting, int world_size) const;
  /// Adds the rows for this rank's pieces if `packs`, and else for all others.
  kernels::CopyPieces add_rows(const Round& round, int rank, bool packs, const Tensor& staging);

  void run_shared(ShardGroup& group) const;

  std::vector<std::span<char>> shared_blocks_;  ///< if they are used
  std::vector<Round> rounds_;
  std::vector<kernels::CopiedPiece> rows_;
  kernels::DeviceTable table_;
};

}  // namespace lockstep::detail
