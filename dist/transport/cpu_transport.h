#pragma once

#include <deque>

#include <lockstep/dist/transport/cpu_collectives.h>
#include <lockstep/dist/transport/transport.h>

namespace lockstep::detail {

/// Runs the CPU's collectives on a thread of its own.
class CpuTransport final : public Transport {
 public:
  /// Collective. `host` is this rank's address.
  CpuTransport(Channel& channel, const std::string& host);
  ~CpuTransport() override;

  void all_reduce(const Tensor& tensor, dist::ReduceOp op) override;
  void broadcast(const Tensor& tensor, int src) override;
  void all_gather(const Tensor& out, const Tensor& in) override;
  void reduce_scatter(const Tensor& out, const Tensor& in, dist::ReduceOp op) override;
  void join() override;

  std::vector<std::span<char>> shared_blocks() const { return collectives_.shared_blocks(); }
  /// Waits until all started work has finished or been dropped, and returns whether it finished.
  bool drain();

 private:
  struct Work {
    const char* name;
    std::function<void()> run;
  };

  void start(Work work, std::initializer_list<Tensor> tensors);
  void serve();
  bool attempt(const Work& work);

  Channel& channel_;
  CpuCollectives collectives_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable is_idle_;
  std::deque<Work> queue_;  ///< the first is running
  /// The memory of started work. The caller's thread lets go of it, so that its reuse does not depend on
  /// timing.
  std::vector<std::shared_ptr<struct Storage>> held_;
  bool failed_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace lockstep::detail
