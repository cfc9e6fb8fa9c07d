#pragma once

#include <deque>

#include <lockstep/dist/control/link.h>

namespace lockstep::detail {

/// A connection that has shown the right token.
struct Arrival {
  Link link;
  Message hello;
};

/// Accepts only connections whose `Hello` has the job's token. It never waits for one of them, so a port
/// scanner that connects and stays silent delays nobody.
class Listener {
 public:
  Listener(std::string token, FileDescriptor socket) : token_(std::move(token)), socket_(std::move(socket)) {}

  Endpoint endpoint() const { return local_endpoint(socket_); }
  /// Returns as soon as anything has happened, or at the deadline.
  std::vector<Arrival> admit(Deadline deadline);

 private:
  std::string token_;
  FileDescriptor socket_;
  std::deque<Link> waiting_;
};

}  // namespace lockstep::detail
