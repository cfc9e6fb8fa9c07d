#pragma once

// TCP sockets that never block, never raise SIGPIPE and are not inherited by other programs or by children of
// `fork`.

#include <chrono>
#include <span>
#include <string>
#include <vector>

#include <poll.h>
#include <sys/socket.h>

#include <lockstep/core/io/file_descriptor.h>
#include <lockstep/dist/control/clock.h>

namespace lockstep::detail {

/// A numeric IPv4 or IPv6 address, and a port.
struct Endpoint {
  std::string host;
  int port = 0;

  friend bool operator==(const Endpoint&, const Endpoint&) = default;
};

std::ostream& operator<<(std::ostream& out, const Endpoint& endpoint);

/// Every address of `host`. An error if it has none.
std::vector<Endpoint> resolve(const std::string& host, int port);
Endpoint local_endpoint(const FileDescriptor& socket);
Endpoint remote_endpoint(const FileDescriptor& socket);

/// Binds the first of `choices` that it can, or throws. Port 0 picks a free one. Until the socket listens, it
/// keeps the port from being handed out, and another socket from this function can still take it.
FileDescriptor bind_to(const std::vector<Endpoint>& choices);
FileDescriptor listen_on(const std::vector<Endpoint>& choices);
/// Empty if nobody is waiting.
FileDescriptor accept_from(const FileDescriptor& listener);
/// Empty on failure, with the reason in `errno`.
FileDescriptor connect_to(const Endpoint& endpoint, Deadline deadline);

/// Raises this process's limit on open descriptors if it leaves no room for `count` more, or says that it
/// cannot.
void make_room_for_descriptors(int64_t count);
/// For sockets that a library has opened: keeps those with one end among `ends` from children of `fork`.
void close_in_children(const std::vector<Endpoint>& ends);
Endpoint to_endpoint(const sockaddr* address, socklen_t length);

/// `poll`, which goes on after a signal. Returns false at the deadline.
bool wait_for_events(std::span<pollfd> interests, Deadline deadline);

/// A socket for datagrams within this machine, under a name that is no file.
FileDescriptor open_mailbox(const std::string& name);
/// Does nothing if there is no such mailbox, or it is full.
void post_to_mailbox(const std::string& name, const std::string& text);

}  // namespace lockstep::detail
