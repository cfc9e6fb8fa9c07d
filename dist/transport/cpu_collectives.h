#pragma once

#include <array>

#include <lockstep/dist/transport/relay.h>
#include <lockstep/dist/transport/shared_memory.h>
#include <lockstep/kernels/cpu/combine.h>

namespace lockstep::detail {

/// The collectives on host memory, made of Gloo's sends and receives. Each returns when it is complete.
///
/// Every element has one owner, which gets it from all other ranks and combines them in rank order. That
/// rounds 16-bit sums once, and gives a result that does not depend on an element's place in the tensor, and
/// so on the layout of the buckets. The elements travel in one of three ways: large tensors on one machine
/// through shared memory, and else straight to their owner in a small job, and through relay.h in a large
/// one.
///
/// Example: 3 ranks sum 48 floats. Rank 1 owns elements 16 to 31: it receives those from ranks 0 and 2,
/// computes (x0 + x1) + x2, and sends the result back to both. A large tensor takes several such rounds.
class CpuCollectives {
 public:
  using Bytes = std::span<char>;
  using Combination = kernels::cpu::Combination;

  /// Collective. `host` is this rank's address.
  CpuCollectives(Channel& channel, const std::string& host);

  void all_reduce(Bytes data, DType dtype, Combination how);
  void reduce_scatter(Bytes out, Bytes in, DType dtype, Combination how);
  void broadcast(Bytes data, int src);
  void all_gather(Bytes out, Bytes in);

  /// By rank. Empty unless all ranks share a machine.
  std::vector<Bytes> shared_blocks() const;
  /// After a failure: lets go of the memory that the failed call was given.
  void close() { mesh_.close(); }

 private:
  /// The bytes that `rank` owns in a round. Rank 0's are the most.
  using Partition = std::function<Bytes(size_t round, int rank)>;

  /// Each collective but the broadcast is one or both of two halves: the owners combine, and they hand out.
  struct Plan {
    size_t rounds = 0;
    Partition part = {};
    std::optional<Combination> combines = {};
    DType dtype = DType::U8;
    /// Where this rank's result of a round goes. Unset: into its own part, and from there to all ranks.
    std::function<Bytes(size_t round)> kept = {};
  };

  /// The most that a rank owns in one round, of a tensor of `bytes`.
  size_t largest_part(size_t bytes) const;
  void run(size_t bytes, const Plan& plan);
  void run_direct(const Plan& plan);
  void run_relayed(const Plan& plan);
  /// For ranks on one machine, where TCP's copies would take as long as a backward. Gloo still carries the
  /// signals, so that a rank's failure shows as it does elsewhere.
  void run_shared(const Plan& plan);
  bool is_shared(size_t bytes) const;
  void wait_for_all();

  /// Combines this rank's part of a round with the same part of every other rank, in rank order.
  void combine(const Plan& plan, size_t round,
               const std::function<const char*(int rank)>& received_from) const;
  /// Where another rank's contribution to a round of `run_direct` arrives.
  Bytes inbox(size_t round, int rank);

  const int rank_;
  const int size_;
  std::vector<int> others_;  ///< starting after this rank, so that not all send to the same one first
  const size_t segment_;
  std::vector<char> inboxes_;
  std::array<char, 2> signals_ = {};  ///< what `wait_for_all` receives and sends
  GlooMesh mesh_;
  Relay relay_;
  SharedMemory shared_;
};

}  // namespace lockstep::detail
