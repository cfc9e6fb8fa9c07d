#pragma once

// In a large job a rank is connected only to those at a distance of 1, 2, 4 and so on (topology.h), so data
// for any other goes through them, in log2(N) steps (Bruck's algorithms). It is only copied on the way, which
// leaves the owner of an element to sum it in rank order, as in a small job.
//
// Example: of 16 ranks, rank 1 has a block for rank 6. The distance is 5, or 1 + 4, so the block goes to rank
// 2 in the first step, stays there in the second, and goes to rank 6 in the third.

#include <lockstep/dist/transport/gloo_mesh.h>

namespace lockstep::detail {

/// One block of bytes for each rank. The calls that move them are collective, with the same block size.
class Relay {
 public:
  Relay(GlooMesh& mesh, int rank, int world_size) : mesh_(mesh), rank_(rank), size_(world_size) {}

  void set_block_size(size_t bytes);
  /// Before `deliver`: what that rank is to get.
  char* block_for(int rank) { return block((rank - rank_ + size_) % size_); }
  /// After either call: what that rank has sent.
  char* block_from(int rank) { return block((rank_ - rank + size_) % size_); }

  /// Takes each block to the rank that it is for.
  void deliver();
  /// Takes this rank's own block to all the others.
  void spread();

 private:
  char* block(int distance) { return blocks_.data() + distance * block_size_; }
  /// Sends to the rank at `distance` ahead, and receives from the one as far behind.
  void shift(int distance, std::span<const char> outgoing, std::span<char> incoming);

  GlooMesh& mesh_;
  const int rank_;
  const int size_;
  size_t block_size_ = 0;
  std::vector<char> blocks_;  ///< by the distance that they travel
  std::vector<char> outgoing_;
  std::vector<char> incoming_;
};

}  // namespace lockstep::detail
