#pragma once

#include <lockstep/dist/process_group.h>

namespace lockstep::detail {

/// Moves one device's tensors between ranks. It checks nothing: the ranks have agreed on each call already.
/// Calls only start their work, which runs in order, beside the caller's, and keeps its tensors alive.
/// Tensors are contiguous, not empty, and not bool; the op is never `Avg`.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void all_reduce(const Tensor& tensor, dist::ReduceOp op) = 0;
  virtual void broadcast(const Tensor& tensor, int src) = 0;
  /// `out` has `world_size` times the elements of `in`, which may be this rank's part of it.
  virtual void all_gather(const Tensor& out, const Tensor& in) = 0;
  /// `in` has `world_size` times the elements of `out`, which may be this rank's part of it.
  virtual void reduce_scatter(const Tensor& out, const Tensor& in, dist::ReduceOp op) = 0;

  /// Orders the caller's later work after all that was started. On the CPU it waits; on a GPU the stream
  /// does.
  virtual void join() = 0;
};

/// Collective. Defined in nccl/nccl_transport.cc, which only a build with CUDA compiles.
std::unique_ptr<Transport> make_nccl_transport(Group& group, Device device);

}  // namespace lockstep::detail
