#pragma once

#include <chrono>

#include <lockstep/core/tensor.h>

namespace lockstep::detail {
class Group;
}

namespace lockstep::dist {

/// The ranks called different things. Every rank throws it, nothing was exchanged, and the group stays
/// usable.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// A rank died, stalled, left or never started. Every later collective of the group throws it again.
class CommunicationError : public Error {
 public:
  using Error::Error;
};

using Seconds = std::chrono::duration<double>;

enum class ReduceOp { Sum, Avg, Min, Max };

/// What is unset comes from the launcher's environment variables.
struct ProcessGroupOptions {
  /// The longest that any wait may take, the first meeting included. Unset: `LOCKSTEP_TIMEOUT`, or 300 s.
  std::optional<Seconds> timeout = {};
  std::optional<int> world_size = {};
  std::optional<int> rank = {};
  std::optional<int> local_rank = {};
  std::optional<std::string> master_addr = {};
  std::optional<int> master_port = {};
  /// A secret that all ranks of the job share.
  std::optional<std::string> token = {};
};

/// A handle to the processes of one job; the connection ends with the last copy. Every method that takes or
/// returns data is collective: all ranks call it, in the same order, from one thread at a time. Gloo carries
/// CPU tensors and NCCL CUDA tensors; the latter are ordered with the device's work, and not waited for.
class ProcessGroup {
 public:
  /// This process alone.
  ProcessGroup();

  int rank() const;
  int world_size() const;
  /// The rank among those on this machine.
  int local_rank() const;

  // None of these can be differentiated, so outside `NoGrad` they refuse a tensor that requires a gradient.

  /// In place. Every rank gets the same bits. Bools combine with "or", or for `Min` with "and".
  void all_reduce(const Tensor& tensor, ReduceOp op = ReduceOp::Sum) const;
  /// In place.
  void broadcast(const Tensor& tensor, int src = 0) const;
  /// Every rank's tensor, by rank. Their first dimensions may differ.
  std::vector<Tensor> all_gather(const Tensor& tensor) const;
  /// This rank's part of the reduced tensor, whose first dimension is cut into `world_size()` equal parts.
  Tensor reduce_scatter(const Tensor& tensor, ReduceOp op = ReduceOp::Sum) const;
  /// The bytes that `src` passes.
  std::string broadcast_bytes(const std::string& bytes, int src = 0) const;
  /// Waits for all ranks. Give it a longer `timeout` to wait for work that one rank does alone.
  void barrier(std::optional<Seconds> timeout = {}) const;

  /// The bytes of all tensors, gradient buckets included, that this rank has put into collectives.
  int64_t bytes_communicated() const;

  /// Not for users.
  explicit ProcessGroup(std::shared_ptr<detail::Group> impl) : impl_(std::move(impl)) {}
  detail::Group& impl() const { return *impl_; }

 private:
  std::shared_ptr<detail::Group> impl_;
};

/// Joins the job that `lockstep-run`, `torchrun`, `mpirun`, `mpiexec` or `srun` started. Without a launcher,
/// the group is this process alone. It may be called any number of times, in the same order on every rank.
ProcessGroup init_process_group(const ProcessGroupOptions& options = {});

}  // namespace lockstep::dist
