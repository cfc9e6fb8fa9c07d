#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <sys/un.h>

#include <lockstep/dist/control/socket.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/kernels/runtime/fork.h>

namespace lockstep::detail {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

AddressList look_up(const std::string& host, int port, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* list = nullptr;
  const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list);
  if (status != 0) fail("cannot find the address of '", host, "': ", gai_strerror(status));
  return {list, freeaddrinfo};
}

/// Empty for a connection that has been reset.
Endpoint query(int (*getter)(int, sockaddr*, socklen_t*), int socket) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof storage;
  return getter(socket, address, &length) == 0 ? to_endpoint(address, length) : Endpoint{};
}

FileDescriptor own_socket(int number) {
  FileDescriptor socket(number);
  if (socket) ForkState::get().close_in_children(socket.get());
  return socket;
}

/// Without /proc, none.
std::vector<int> open_descriptors() {
  std::vector<int> numbers;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored))
    numbers.push_back(std::stoi(entry.path().filename()));
  return numbers;
}

void switch_on(const FileDescriptor& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.get(), level, option, &on, sizeof on);
}

sockaddr_un mailbox_address(const std::string& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Endpoint& endpoint) {
  const bool is_v6 = endpoint.host.find(':') != std::string::npos;
  return out << (is_v6 ? "[" + endpoint.host + "]" : endpoint.host) << ':' << endpoint.port;
}

Endpoint to_endpoint(const sockaddr* address, socklen_t length) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  const int status = getnameinfo(address, length, host.data(), host.size(), port.data(), port.size(),
                                 NI_NUMERICHOST | NI_NUMERICSERV);
  const bool is_ip = address->sa_family == AF_INET || address->sa_family == AF_INET6;
  return status == 0 && is_ip ? Endpoint{host.data(), std::stoi(port.data())} : Endpoint{};
}

std::vector<Endpoint> resolve(const std::string& host, int port) {
  std::vector<Endpoint> endpoints;
  const AddressList list = look_up(host, port, 0);
  for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next)
    endpoints.push_back(to_endpoint(entry->ai_addr, entry->ai_addrlen));
  return endpoints;
}

Endpoint local_endpoint(const FileDescriptor& socket) { return query(getsockname, socket.get()); }
Endpoint remote_endpoint(const FileDescriptor& socket) { return query(getpeername, socket.get()); }

FileDescriptor bind_to(const std::vector<Endpoint>& choices) {
  std::string problem;
  for (const Endpoint& endpoint : choices) {
    const AddressList address = look_up(endpoint.host, endpoint.port, AI_NUMERICHOST);
    FileDescriptor result = own_socket(socket(address->ai_family, SOCK_STREAM | kFlags, 0));
    if (result) {
      switch_on(result, SOL_SOCKET, SO_REUSEADDR);
      if (bind(result.get(), address->ai_addr, address->ai_addrlen) == 0) return result;
    }
    // Past a port that is taken, the other ranks would still find its owner first.
    const bool taken = errno == EADDRINUSE;
    const std::string reason = last_system_error();
    problem = concat(endpoint, ": ", reason);
    if (taken) break;
  }
  fail("cannot listen on ", problem);
}

FileDescriptor listen_on(const std::vector<Endpoint>& choices) {
  FileDescriptor result = bind_to(choices);
  if (listen(result.get(), SOMAXCONN) == 0) return result;
  const std::string reason = last_system_error();
  fail("cannot listen on ", local_endpoint(result), ": ", reason);
}

FileDescriptor accept_from(const FileDescriptor& listener) {
  FileDescriptor result = own_socket(accept4(listener.get(), nullptr, nullptr, kFlags));
  if (result) {
    switch_on(result, IPPROTO_TCP, TCP_NODELAY);
  } else if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
    const bool at_limit = errno == EMFILE;
    fail("cannot accept a connection: ", last_system_error(), at_limit ? "; raise `ulimit -n`" : "");
  }
  return result;
}

FileDescriptor connect_to(const Endpoint& endpoint, Deadline deadline) {
  const AddressList address = look_up(endpoint.host, endpoint.port, AI_NUMERICHOST);
  FileDescriptor result = own_socket(socket(address->ai_family, SOCK_STREAM | kFlags, 0));
  if (!result) return {};
  switch_on(result, IPPROTO_TCP, TCP_NODELAY);
  // So that its port, during the connection and after it, does not keep a later job from listening.
  switch_on(result, SOL_SOCKET, SO_REUSEADDR);
  if (connect(result.get(), address->ai_addr, address->ai_addrlen) != 0 && errno != EINPROGRESS) return {};
  pollfd interest{result.get(), POLLOUT, 0};
  int error = ETIMEDOUT;
  socklen_t length = sizeof error;
  if (wait_for_events({&interest, 1}, deadline))
    getsockopt(result.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  // TCP connects a socket to itself if it happens to be given the port that it calls.
  if (error == 0 && local_endpoint(result) == endpoint) error = ECONNREFUSED;
  if (error == 0) return result;
  errno = error;
  return {};
}

void make_room_for_descriptors(int64_t count) {
  constexpr rlim_t kSpare = 256;  // for strangers' connections, NCCL, saves and logs
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  const rlim_t needed =
      std::max<size_t>(open_descriptors().size(), 4) - 1 + count;  // the listing takes one itself
  if (limit.rlim_cur >= needed + kSpare) return;
  const rlimit raised = {std::min(needed + kSpare, limit.rlim_max), limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
  if (limit.rlim_cur < needed) {
    fail("this job needs ", needed, " open descriptors in each rank, but `ulimit -n` allows ", limit.rlim_cur,
         " and the hard limit is ", limit.rlim_max, "; raise them");
  }
}

void close_in_children(const std::vector<Endpoint>& ends) {
  for (const int number : open_descriptors()) {
    // Its owner's thread may close it at any time, and the number may then go to another file. So the file is
    // identified before it is found to be one of ours, and without using the descriptor.
    struct stat file = {};
    if (stat(concat("/proc/self/fd/", number).c_str(), &file) != 0) continue;
    for (const auto getter : {getsockname, getpeername}) {
      if (std::ranges::find(ends, query(getter, number)) != ends.end())
        ForkState::get().close_in_children(number, {file.st_dev, file.st_ino});
    }
  }
}

bool wait_for_events(std::span<pollfd> interests, Deadline deadline) {
  const int64_t longest_poll = deadline == Deadline::max() ? 3'600'000 : Clock::kTick.count();
  while (true) {
    const int64_t left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    const auto milliseconds = static_cast<int>(std::clamp<int64_t>(left, 0, longest_poll));
    const int ready = poll(interests.data(), interests.size(), milliseconds);
    if (ready > 0) return true;
    if (ready < 0 && errno != EINTR) fail("cannot wait for a socket: ", last_system_error());
    if (left <= 0) return false;
  }
}

FileDescriptor open_mailbox(const std::string& name) {
  FileDescriptor result(socket(AF_UNIX, SOCK_DGRAM | kFlags, 0));
  const sockaddr_un address = mailbox_address(name);
  if (!result || bind(result.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
    fail("cannot open a local socket: ", last_system_error());
  return result;
}

void post_to_mailbox(const std::string& name, const std::string& text) {
  const FileDescriptor sender(socket(AF_UNIX, SOCK_DGRAM | kFlags, 0));
  if (!sender) return;
  const sockaddr_un address = mailbox_address(name);
  sendto(sender.get(), text.data(), text.size(), MSG_NOSIGNAL, reinterpret_cast<const sockaddr*>(&address),
         sizeof address);
}

}  // namespace lockstep::detail
