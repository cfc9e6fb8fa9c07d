#pragma once

#include <deque>

#include <lockstep/dist/control/channel.h>

namespace gloo::transport {
class Context;
class Device;
class UnboundBuffer;
}  // namespace gloo::transport

namespace lockstep::detail {

/// Completes "rank 1 called ..." and "during ..." while the CPU's transport is set up.
inline constexpr const char* kFirstOnCpu = "a first collective on the CPU";

/// Gloo's connections to this rank's peers (topology.h). One thread uses it, with SIGPIPE blocked. A wait
/// throws if its connection fails, at the timeout, and as soon as the group breaks.
class GlooMesh {
 public:
  /// Counts the sends and receives that were started.
  using Ticket = int64_t;
  enum Tag { kContribution, kResult, kSignal, kRelayed };

  /// Collective. `host` is this rank's address.
  GlooMesh(Channel& channel, const std::string& host);
  ~GlooMesh();

  /// These only start. A send is matched with the earliest receive with its tag, which must have the same
  /// size.
  void send(int rank, Tag tag, std::span<const char> bytes);
  void receive(int rank, Tag tag, std::span<char> bytes);
  /// Stands for all that has been started so far.
  Ticket ticket() const { return finished_ + static_cast<Ticket>(pending_.size()); }
  void wait(Ticket ticket);

  /// Drops the connections. After it, Gloo touches none of the memory that it was given.
  void close();

 private:
  struct Pending {
    std::unique_ptr<gloo::transport::UnboundBuffer> buffer;
    bool is_send;
  };

  void connect();
  void close_connections();
  /// Calls off a wait that is overdue or has lost its group.
  void supervise(bool is_broken);

  Channel& channel_;
  const std::vector<int> peers_;
  std::shared_ptr<gloo::transport::Device> device_;
  std::shared_ptr<gloo::transport::Context> context_;
  std::deque<Pending> pending_;
  Ticket finished_ = 0;

  std::mutex mutex_;  ///< for what `supervise` reads
  gloo::transport::UnboundBuffer* awaited_ = nullptr;
  Deadline deadline_;  ///< of `awaited_`
  bool connecting_ = false;
};

}  // namespace lockstep::detail
