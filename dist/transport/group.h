#pragma once

// A transport that is given different calls on different ranks hangs or mixes up data. So a collective has
// two stages: `agree` compares a description of the call over the control channel, and only then do the
// `start_` methods move tensors, through Gloo on the CPU or NCCL on a GPU.
//
// Invariant: a failure in `agree` because the calls differ leaves the group usable, since nothing has moved.
// A rank that fails after it must call `abandon`, since the others are already waiting for its data.
//
// Example: if rank 0 passes "all_reduce(sum) of f32 [3] on cpu" and rank 1 "barrier", both throw a
// `MismatchError` that quotes the two.

#include <mutex>

#include <lockstep/core/autograd/reducer.h>
#include <lockstep/core/autograd/sharding.h>
#include <lockstep/dist/transport/transport.h>
#include <lockstep/kernels/runtime/fork.h>

namespace lockstep::detail {

class Channel;
struct ControlTraffic;
class CpuTransport;
struct Job;

/// What a `dist::ProcessGroup` refers to. With one rank, every method works and nothing is sent.
class Group final : public ShardGroup {
 public:
  /// Collective.
  explicit Group(const Job& job);
  ~Group() override;

  int rank() const override;
  int world_size() const override;
  int local_rank() const;
  dist::Seconds timeout() const;

  /// Collective, over the control channel: the ranks' payloads. If their actions differ, all throw
  /// `MismatchError`, which quotes each. `action` completes "rank 1 called ...".
  Answers agree(const std::string& action, const std::string& payload, const Merge& merge,
                std::optional<dist::Seconds> timeout = {});
  Answers agree(const std::string& action, const std::string& payload = {}) override {
    return agree(action, payload, {});
  }
  /// Collective: runs `work` here, and returns what it gave on each rank. If it throws on any rank, all
  /// throw, even if it has collectives of its own. Callers retry after an `OutOfMemoryError`, so all get that
  /// type.
  Answers gather_results(const std::string& action, const std::function<std::string()>& work);
  /// The same for work without a result.
  void run_on_all(const std::string& action, const std::function<void()>& work) override;
  ControlTraffic control_traffic() const;

  /// The first call for the CPU, and the first for a GPU, is collective: it connects Gloo or NCCL.
  Transport& transport(Device device);
  /// Refuses a second GPU: ranks could not tell whether they mean the same communicator.
  void check_device(const char* op, Device device) const;
  /// Start work on the tensor's transport, and count its bytes.
  void start_all_reduce(const Tensor& tensor, dist::ReduceOp op = dist::ReduceOp::Sum);
  void start_max(const Tensor& tensor) override { start_all_reduce(tensor, dist::ReduceOp::Max); }
  void start_broadcast(const Tensor& tensor, int src) override;
  void start_all_gather(const Tensor& out, const Tensor& in) override;
  void start_reduce_scatter(const Tensor& out, const Tensor& in, dist::ReduceOp op);
  /// `Transport::join` on every transport.
  void join() override;
  /// If CPU ranks share a machine: each one's block of shared memory, of which a rank may write only its own.
  /// Otherwise empty. The transport uses them too, so call `pass_shared_blocks` before and after any access.
  std::vector<std::span<char>> shared_blocks() const override;
  /// Collective: returns once all ranks are done with those blocks. Counts `bytes` as communicated.
  void pass_shared_blocks(int64_t bytes) override;
  /// For data that did not go through a `start_` method. All ranks must count alike (replicas/report.cc).
  void count_bytes(size_t bytes) { bytes_ += world_size() > 1 ? static_cast<int64_t>(bytes) : 0; }
  int64_t bytes_communicated() const { return bytes_; }

  /// Throws `CommunicationError` if the group is known to be broken. Cheap, and safe from any thread.
  void check() const;
  /// For a transport whose wait ran out or whose peer failed: finds out which rank is at fault, breaks the
  /// group and throws. `during` completes "... during ...". Safe from any thread.
  [[noreturn]] void fail_waiting(const std::string& during);
  /// Breaks the group because a rank, by default this one, cannot finish what it agreed to, and tells the
  /// others why. Returns once no started CPU work touches its tensors any more.
  void abandon(const std::string& why, int culprit) noexcept;
  void abandon(const std::string& why) noexcept override { abandon(why, rank()); }

  /// Serves every `DataParallel` of the group.
  std::weak_ptr<Reducer> reducer;

 private:
  void connect_cpus();
  /// Counts a call, and returns who carries it, or null if there is nothing to carry.
  Transport* begin_transfer(const Tensor& in);

  bool is_inherited() const { return process_.is_inherited() && world_size() > 1; }
  void refuse_if_inherited() const;

  ProcessMark process_;
  std::unique_ptr<Channel> channel_;
  std::string host_;      ///< this rank's address, as the others reach it
  std::mutex cpu_mutex_;  ///< for setting `cpu_`, which `abandon` reads on any thread
  std::unique_ptr<CpuTransport> cpu_;
  std::unique_ptr<Transport> gpu_;
  Device gpu_device_;
  int64_t bytes_ = 0;
  int64_t agreements_ = 0;  ///< the calls of `agree` so far
};

}  // namespace lockstep::detail
