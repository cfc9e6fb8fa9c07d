#include <gloo/transport/context.h>
#include <gloo/transport/tcp/address.h>
#include <gloo/transport/tcp/device.h>

#include <lockstep/dist/control/signal_block.h>
#include <lockstep/dist/transport/gloo_mesh.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

constexpr const char* kJoining = "init_process_group";

/// Gloo's own timeout would also count the time for which the job is suspended, and its expiry is final.
constexpr std::chrono::hours kNever{24 * 365};

Endpoint endpoint_of(const std::vector<char>& bytes) {
  const sockaddr_storage address = gloo::transport::tcp::Address(bytes).getSockaddr();
  return to_endpoint(reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

std::chrono::milliseconds in_milliseconds(dist::Seconds time) {
  return std::chrono::ceil<std::chrono::milliseconds>(time);
}

}  // namespace

GlooMesh::GlooMesh(Channel& channel) : channel_(channel) {
  const Job& job = channel.job();
  try {
    const SignalBlock block;
    device_ = gloo::transport::tcp::CreateDevice(channel.host().c_str());
    context_ = device_->createContext(job.rank, job.world_size);
    // This serves only to connect, for which Gloo allows five times as long.
    context_->setTimeout(in_milliseconds(job.timeout / 5));
    for (int rank = 0; rank < job.world_size; ++rank) {
      if (rank != job.rank) context_->createPair(rank);
    }
  } catch (const std::exception& error) {
    fail("Gloo cannot use the address ", channel.host(), ": ", error.what());
  }
  try {
    connect();
  } catch (const std::exception& error) {
    channel.supervise_with({});
    channel.investigate(channel.is_broken() ? kJoining
                                            : concat(kJoining, ", where Gloo says: ", error.what()));
  }
}

GlooMesh::~GlooMesh() {
  channel_.supervise_with({});
  close();
}

void GlooMesh::connect() {
  // Each pair of ranks has its own address. All have one length, and a rank's own place stays blank.
  const Job& job = channel_.job();
  const size_t length = context_->getPair(job.rank == 0 ? 1 : 0)->address().bytes().size();
  std::string addresses;
  for (int rank = 0; rank < job.world_size; ++rank) {
    const std::vector<char> bytes =
        rank == job.rank ? std::vector<char>(length) : context_->getPair(rank)->address().bytes();
    addresses.append(bytes.data(), bytes.size());
  }
  const std::vector<Channel::Call> calls = channel_.exchange({kJoining, addresses}, job.timeout);

  std::vector<Endpoint> ends;
  connecting_ = true;
  channel_.supervise_with([this](bool is_broken) { supervise(is_broken); });
  for (int rank = 0; rank < job.world_size; ++rank) {
    if (rank == job.rank) continue;
    channel_.check(kJoining);
    if (calls[rank].payload.size() != addresses.size()) fail("rank ", rank, " has another version of Gloo");
    const std::string address = calls[rank].payload.substr(job.rank * length, length);
    const std::vector<char> theirs(address.begin(), address.end());
    for (const std::vector<char>& end : {theirs, context_->getPair(rank)->address().bytes()})
      ends.push_back(endpoint_of(end));
    context_->getPair(rank)->connect(theirs);
  }
  close_in_children(ends);
  {
    const std::lock_guard lock(mutex_);
    connecting_ = false;
  }
  // Nobody may leave, and reset its connections, while another rank is still completing them.
  channel_.exchange({kJoining, {}}, job.timeout);
}

void GlooMesh::send(int rank, int tag, std::span<const char> bytes) {
  if (bytes.empty()) return;
  pending_.push_back({context_->createUnboundBuffer(const_cast<char*>(bytes.data()), bytes.size()), true});
  pending_.back().buffer->send(rank, tag);
}

void GlooMesh::receive(int rank, int tag, std::span<char> bytes) {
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
  for (int rank = 0; rank < context_->size; ++rank) {
    if (rank != context_->rank) context_->getPair(rank)->close();
  }
}

void GlooMesh::supervise(bool is_broken) {
  const std::lock_guard lock(mutex_);
  if (connecting_ && is_broken) close_connections();
  if (awaited_ == nullptr || (!is_broken && Clock::now() < deadline_)) return;
  awaited_->abortWaitSend();
  awaited_->abortWaitRecv();
}

}  // namespace lockstep::detail
