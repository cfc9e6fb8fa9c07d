#include <algorithm>

#include <lockstep/dist/transport/cpu_collectives.h>

namespace lockstep::detail {
namespace {

enum Tag { kContribution, kResult, kSignal };

/// What a rank receives for one round of a reduction: little enough to be combined and sent back while it is
/// still in the cache, and enough to make the cost of a message negligible.
constexpr size_t kRoundBytes = 1 << 20;
constexpr size_t kSmallestSegment = 64 << 10;
constexpr size_t kAlignment = 64;
/// One round travels while another is combined.
constexpr size_t kRoundsInFlight = 2;
/// Copies go in pieces too, so that the timeout bounds the time without progress, not that of a large tensor.
constexpr size_t kCopyBytes = 4 << 20;

/// The size of one rank's shared memory, which has a slot for each rank.
constexpr size_t kSharedBytes = 16 << 20;

size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

/// Piece `index` of `size` bytes: shorter at the end, and empty past it.
std::span<char> piece(std::span<char> bytes, size_t index, size_t size) {
  const size_t begin = std::min(index * size, bytes.size());
  return bytes.subspan(begin, std::min(size, bytes.size() - begin));
}

}  // namespace

CpuCollectives::CpuCollectives(Channel& channel)
    : rank_(channel.job().rank),
      size_(channel.job().world_size),
      segment_(std::max(kSmallestSegment, kRoundBytes / (size_ - 1) / kAlignment * kAlignment)),
      inboxes_(kRoundsInFlight * (size_ - 1) * segment_),
      mesh_(channel),
      shared_(channel, kSharedBytes) {
  for (int step = 1; step < size_; ++step) others_.push_back((rank_ + step) % size_);
}

CpuCollectives::Bytes CpuCollectives::inbox(size_t round, int rank) {
  return piece(inboxes_, round % kRoundsInFlight * (size_ - 1) + rank - (rank > rank_ ? 1 : 0), segment_);
}

void CpuCollectives::combine(char* result, Bytes own,
                             const std::function<const char*(int rank)>& received_from, DType dtype,
                             Combination how) const {
  std::vector<const void*> inputs(size_);
  for (int rank = 0; rank < size_; ++rank) inputs[rank] = rank == rank_ ? own.data() : received_from(rank);
  kernels::cpu::combine(how, dtype, result, inputs, std::ssize(own) / element_size(dtype));
}

void CpuCollectives::reduce(size_t rounds, const Partition& part, Bytes out, DType dtype, Combination how) {
  const auto start = [&](size_t round) {
    for (const int other : others_) {
      mesh_.receive(other, kContribution, inbox(round, other).first(part(round, rank_).size()));
      mesh_.send(other, kContribution, part(round, other));
    }
    return mesh_.ticket();
  };

  GlooMesh::Ticket next = start(0);
  for (size_t round = 0; round < rounds; ++round) {
    const GlooMesh::Ticket current = next;
    if (round + 1 < rounds) next = start(round + 1);
    mesh_.wait(current);

    const Bytes own = part(round, rank_);
    char* result = out.empty() ? own.data() : piece(out, round, segment_).data();
    combine(result, own, [&](int rank) { return inbox(round, rank).data(); }, dtype, how);
    if (!out.empty()) continue;
    for (const int other : others_) {
      mesh_.receive(other, kResult, part(round, other));
      mesh_.send(other, kResult, own);
    }
  }
  mesh_.wait(mesh_.ticket());
}

void CpuCollectives::wait_for_all() {
  static constexpr char kHere = 0;
  for (const int other : others_) {
    mesh_.receive(other, kSignal, inbox(0, other).first(1));
    mesh_.send(other, kSignal, {&kHere, 1});
  }
  mesh_.wait(mesh_.ticket());
}

// `slot(a, b)` holds rank a's contribution to the part that b owns, and `slot(b, b)` holds b's result. A
// `wait_for_all` lies between writing a slot and reading it, and another between reading and rewriting it.
void CpuCollectives::all_reduce_shared(Bytes data, DType dtype, Combination how) {
  const size_t share = kSharedBytes / size_ / kAlignment * kAlignment;
  const auto slot = [&](int writer, int owner) { return shared_.block_of(writer) + owner * share; };
  for (size_t round = 0; round < divide_up(data.size(), size_ * share); ++round) {
    const auto part = [&](int owner) { return piece(data, round * size_ + owner, share); };
    for (const int other : others_) std::ranges::copy(part(other), slot(rank_, other));
    wait_for_all();
    const Bytes own = part(rank_);
    combine(own.data(), own, [&](int rank) { return slot(rank, rank_); }, dtype, how);
    std::ranges::copy(own, slot(rank_, rank_));
    wait_for_all();
    for (const int other : others_) std::copy_n(slot(other, other), part(other).size(), part(other).data());
  }
}

void CpuCollectives::all_reduce(Bytes data, DType dtype, Combination how) {
  if (shared_.is_usable() && data.size() > kSmallestSegment) return all_reduce_shared(data, dtype, how);
  const size_t rounds = divide_up(data.size(), size_ * segment_);
  const size_t share = divide_up(data.size(), rounds * size_ * kAlignment) * kAlignment;
  const auto part = [&](size_t round, int rank) { return piece(data, round * size_ + rank, share); };
  reduce(rounds, part, {}, dtype, how);
}

void CpuCollectives::reduce_scatter(Bytes out, Bytes in, DType dtype, Combination how) {
  const auto part = [&](size_t round, int rank) {
    return piece(piece(in, rank, out.size()), round, segment_);
  };
  reduce(divide_up(out.size(), segment_), part, out, dtype, how);
}

void CpuCollectives::broadcast(Bytes data, int src) {
  // A binary tree, in which a rank passes one piece on while it receives the next.
  const int place = (rank_ - src + size_) % size_;
  const auto rank_at = [&](int position) { return (position + src) % size_; };
  const size_t pieces = divide_up(data.size(), kCopyBytes);
  for (size_t index = 0; index < pieces; ++index) {
    const Bytes bytes = piece(data, index, kCopyBytes);
    if (place != 0) mesh_.receive(rank_at((place - 1) / 2), kResult, bytes);
    mesh_.wait(mesh_.ticket());
    for (const int child : {2 * place + 1, 2 * place + 2}) {
      if (child < size_) mesh_.send(rank_at(child), kResult, bytes);
    }
  }
  mesh_.wait(mesh_.ticket());
}

void CpuCollectives::all_gather(Bytes out, Bytes in) {
  const Bytes own = piece(out, rank_, in.size());
  if (own.data() != in.data()) std::ranges::copy(in, own.begin());
  for (size_t index = 0; index < divide_up(in.size(), kCopyBytes); ++index) {
    for (const int other : others_) {
      mesh_.receive(other, kResult, piece(piece(out, other, in.size()), index, kCopyBytes));
      mesh_.send(other, kResult, piece(own, index, kCopyBytes));
    }
    mesh_.wait(mesh_.ticket());
  }
}

}  // namespace lockstep::detail
