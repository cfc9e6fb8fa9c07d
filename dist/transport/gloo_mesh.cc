#include <future>

#include <gloo/transport/context.h>
#include <gloo/transport/tcp/address.h>
#include <gloo/transport/tcp/device.h>
#include <sched.h>

#include <lockstep/dist/control/signal_block.h>
#include <lockstep/dist/control/topology.h>
#include <lockstep/dist/transport/gloo_mesh.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

/// Gloo's own timeout would also count the time for which the job is suspended, and its expiry is final.
constexpr std::chrono::hours kNever{24 * 365};

Endpoint endpoint_of(const std::vector<char>& bytes) {
  const sockaddr_storage address = gloo::transport::tcp::Address(bytes).getSockaddr();
  return to_endpoint(reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

std::chrono::milliseconds in_milliseconds(dist::Seconds time) {
  return std::chrono::ceil<std::chrono::milliseconds>(time);
}

/// A Gloo device has a thread that serves its sockets, and that spins while another thread holds a
/// connection's lock. If all cores are busy and it has displaced that very thread on waking, it spins for a
/// whole time slice, which makes a small collective take 2 to 4 ms instead of 0.3. Under `SCHED_BATCH` a
/// thread displaces none on waking, so the device is made on a thread from which its own inherits that
/// policy.
std::shared_ptr<gloo::transport::Device> make_device(const std::string& host) {
  const SignalBlock block;
  const auto make = [&] {
    // A policy that the user has chosen stays. A refusal costs only speed.
    const sched_param priority{};
    if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &priority);
    return gloo::transport::tcp::CreateDevice(host.c_str());
  };
  return std::async(std::launch::async, make).get();
}

}  // namespace

GlooMesh::GlooMesh(Channel& channel, const std::string& host)
    : channel_(channel), peers_(peers_of(channel.job().rank, channel.job().world_size)) {
  const Job& job = channel.job();
  try {
    device_ = make_device(host);
    context_ = device_->createContext(job.rank, job.world_size);
    // This serves only to connect, for which Gloo allows five times as long.
    context_->setTimeout(in_milliseconds(job.timeout / 5));
    for (const int peer : peers_) context_->createPair(peer);
  } catch (const std::exception& error) {
    fail("Gloo cannot use the address ", host, ": ", error.what());
  }
  try {
    connect();
  } catch (const std::exception& error) {
    channel.supervise_with({});
    channel.investigate(channel.is_broken() ? kFirstOnCpu
                                            : concat(kFirstOnCpu, ", where Gloo says: ", error.what()));
  }
}

GlooMesh::~GlooMesh() {
  channel_.supervise_with({});
  close();
}

void GlooMesh::connect() {
  // Each pair of ranks has its own address.
  std::map<int, std::string> own;
  for (const int peer : peers_) {
    const std::vector<char> bytes = context_->getPair(peer)->address().bytes();
    own[peer].assign(bytes.begin(), bytes.end());
  }
  const std::map<int, std::string> addresses = channel_.exchange_with_peers(kFirstOnCpu, own);

  std::vector<Endpoint> ends;
  connecting_ = true;
  channel_.supervise_with([this](bool is_broken) { supervise(is_broken); });
  // Connecting waits for the other side. In ascending order, no two ranks can wait for each other.
  for (const auto& [peer, address] : addresses) {
    channel_.check(kFirstOnCpu);
    if (address.size() != own[peer].size()) fail("rank ", peer, " has another version of Gloo");
    const std::vector<char> theirs(address.begin(), address.end());
    for (const std::vector<char>& end : {theirs, context_->getPair(peer)->address().bytes()})
      ends.push_back(endpoint_of(end));
    context_->getPair(peer)->connect(theirs);
  }
  close_in_children(ends);
  {
    const std::lock_guard lock(mutex_);
    connecting_ = false;
  }
  // Nobody may leave, and reset its connections, while another rank is still completing them.
  channel_.exchange(kFirstOnCpu, {}, channel_.job().timeout);
}

void GlooMesh::send(int rank, Tag tag, std::span<const char> bytes) {
  if (bytes.empty()) return;
  pending_.push_back({context_->createUnboundBuffer(const_cast<char*>(bytes.data()), bytes.size()), true});
  pending_.back().buffer->send(rank, tag);
}

void GlooMesh::receive(int rank, Tag tag, std::span<char> bytes) {
  if (bytes.empty()) return;
  pending_.push_back({context_->createUnboundBuffer(bytes.data(), bytes.size()), false});
  pending_.back().buffer->recv(rank, tag);
}

void GlooMesh::wait(Ticket ticket) {
  const auto watch = [&](gloo::transport::UnboundBuffer* buffer) {
    const std::lock_guard lock(mutex_);
    awaited_ = buffer;
    deadline_ = after(channel_.job().timeout);
  };

  for (; finished_ < ticket; ++finished_) {
    const auto& [buffer, is_send] = pending_.front();
    watch(buffer.get());
    const bool done =
        !channel_.is_broken() && (is_send ? buffer->waitSend(kNever) : buffer->waitRecv(kNever));
    if (!done) fail("the wait was called off");
    watch(nullptr);
    pending_.pop_front();
  }
}

void GlooMesh::close() {
  const std::lock_guard lock(mutex_);
  awaited_ = nullptr;
  close_connections();
  pending_.clear();
}

void GlooMesh::close_connections() {
  for (const int peer : peers_) context_->getPair(peer)->close();
}

void GlooMesh::supervise(bool is_broken) {
  const std::lock_guard lock(mutex_);
  if (connecting_ && is_broken) close_connections();
  if (awaited_ == nullptr || (!is_broken && Clock::now() < deadline_)) return;
  awaited_->abortWaitSend();
  awaited_->abortWaitRecv();
}

}  // namespace lockstep::detail
