#pragma once

#include <lockstep/dist/transport/gloo_mesh.h>
#include <lockstep/dist/transport/shared_memory.h>
#include <lockstep/kernels/cpu/combine.h>

namespace lockstep::detail {

/// The collectives on host memory, made of Gloo's sends and receives. Each returns when it is complete.
///
/// Every element has one owner, which gets it straight from all other ranks and combines them in rank order.
/// That moves as many bytes as a ring, but rounds 16-bit sums once, and gives a result that does not depend
/// on an element's place in the tensor, and so on the layout of the buckets.
///
/// Example: 3 ranks sum 48 floats. Rank 1 owns elements 16 to 31: it receives those from ranks 0 and 2,
/// computes (x0 + x1) + x2, and sends the result back to both. A large tensor takes several such rounds.
class CpuCollectives {
 public:
  using Bytes = std::span<char>;
  using Combination = kernels::cpu::Combination;

  /// Collective.
  explicit CpuCollectives(Channel& channel);

  void all_reduce(Bytes data, DType dtype, Combination how);
  void reduce_scatter(Bytes out, Bytes in, DType dtype, Combination how);
  void broadcast(Bytes data, int src);
  void all_gather(Bytes out, Bytes in);

  /// After a failure: lets go of the memory that the failed call was given.
  void close() { mesh_.close(); }

 private:
  /// The bytes that `rank` owns in a round.
  using Partition = std::function<Bytes(size_t round, int rank)>;

  /// With an empty `out`, every rank gets all results, in place.
  void reduce(size_t rounds, const Partition& part, Bytes out, DType dtype, Combination how);
  /// Combines this rank's `own` part with the same part of every other rank, in rank order.
  void combine(char* result, Bytes own, const std::function<const char*(int rank)>& received_from,
               DType dtype, Combination how) const;
  /// Where another rank's contribution to a round arrives.
  Bytes inbox(size_t round, int rank);
  /// The same all-reduce for ranks on one machine, where TCP's copies would take as long as a backward.
  /// Gloo still carries the signals, so that a rank's failure shows as it does elsewhere.
  void all_reduce_shared(Bytes data, DType dtype, Combination how);
  void wait_for_all();

  const int rank_;
  const int size_;
  std::vector<int> others_;  ///< starting after this rank, so that not all send to the same one first
  const size_t segment_;
  std::vector<char> inboxes_;
  GlooMesh mesh_;
  SharedMemory shared_;
};

}  // namespace lockstep::detail
