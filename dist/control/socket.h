#pragma once

// TCP sockets that never block, never raise SIGPIPE and are not inherited by other programs.

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <poll.h>
#include <sys/socket.h>

namespace lockstep::detail {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;

inline Deadline after(std::chrono::duration<double> time) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(time);
}

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

/// A numeric IPv4 or IPv6 address, and a port.
struct Endpoint {
  std::string host;
  int port = 0;

  friend bool operator==(const Endpoint&, const Endpoint&) = default;
};

std::ostream& operator<<(std::ostream& out, const Endpoint& endpoint);

/// The text of `errno`.
std::string last_system_error();

/// Every address of `host`. An error if it has none.
std::vector<Endpoint> resolve(const std::string& host, int port);
Endpoint local_endpoint(const Descriptor& socket);
Endpoint remote_endpoint(const Descriptor& socket);

/// Binds the first of `choices` that it can, or throws. Port 0 picks a free one. Until the socket listens, it
/// keeps the port from being handed out, and another socket from this function can still take it.
Descriptor bind_to(const std::vector<Endpoint>& choices);
Descriptor listen_on(const std::vector<Endpoint>& choices);
/// Empty if nobody is waiting.
Descriptor accept_from(const Descriptor& listener);
/// Empty on failure, with the reason in `errno`.
Descriptor connect_to(const Endpoint& endpoint, Deadline deadline);

/// `poll`, which goes on after a signal. Returns false at the deadline.
bool wait_for_events(std::span<pollfd> interests, Deadline deadline);

/// A socket for datagrams within this machine, under a name that is no file.
Descriptor open_mailbox(const std::string& name);
/// Does nothing if there is no such mailbox, or it is full.
void post_to_mailbox(const std::string& name, const std::string& text);

}  // namespace lockstep::detail
