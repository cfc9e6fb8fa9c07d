#include <algorithm>
#include <ranges>

#include <lockstep/dist/control/topology.h>
#include <lockstep/dist/transport/cpu_collectives.h>

namespace lockstep::detail {
namespace {

/// What a rank receives for one round of a reduction: little enough to be combined and sent back while it is
/// still in the cache, and enough to make the cost of a message negligible.
constexpr size_t kRoundBytes = 1 << 20;
constexpr size_t kAlignment = 64;
/// One round travels while another is combined.
constexpr size_t kRoundsInFlight = 2;
/// Copies go in pieces too, so that the timeout bounds the time without progress, not that of a large tensor.
constexpr size_t kCopyBytes = 4 << 20;

/// The size of one rank's shared memory, which has a slot for each rank.
constexpr size_t kSharedBytes = 16 << 20;
/// A smaller tensor is no larger than a socket's buffer, and gains nothing from shared memory.
constexpr size_t kSmallestShared = 64 << 10;

size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
size_t aligned_share(size_t bytes, size_t ranks) {
  return std::max<size_t>(bytes / ranks / kAlignment, 1) * kAlignment;
}

/// Piece `index` of `size` bytes: shorter at the end, and empty past it.
std::span<char> piece(std::span<char> bytes, size_t index, size_t size) {
  const size_t begin = std::min(index * size, bytes.size());
  return bytes.subspan(begin, std::min(size, bytes.size() - begin));
}

}  // namespace

CpuCollectives::CpuCollectives(Channel& channel, const std::string& host)
    : rank_(channel.job().rank),
      size_(channel.job().world_size),
      segment_(aligned_share(kRoundBytes, size_ - 1)),
      inboxes_(size_ <= kMostFullyConnected ? kRoundsInFlight * (size_ - 1) * segment_ : 0),
      mesh_(channel, host),
      relay_(mesh_, rank_, size_),
      shared_(channel, host, kSharedBytes) {
  for (int step = 1; step < size_; ++step) others_.push_back((rank_ + step) % size_);
}

void CpuCollectives::all_reduce(Bytes data, DType dtype, Combination how) {
  const size_t rounds = divide_up(data.size(), size_ * largest_part(data.size()));
  const size_t share = divide_up(data.size(), rounds * size_ * kAlignment) * kAlignment;
  const auto part = [&](size_t round, int rank) { return piece(data, round * size_ + rank, share); };
  run(data.size(), {rounds, part, how, dtype});
}

void CpuCollectives::reduce_scatter(Bytes out, Bytes in, DType dtype, Combination how) {
  const size_t share = largest_part(in.size());
  const auto part = [&](size_t round, int rank) { return piece(piece(in, rank, out.size()), round, share); };
  const auto kept = [&](size_t round) { return piece(out, round, share); };
  run(in.size(), {divide_up(out.size(), share), part, how, dtype, kept});
}

void CpuCollectives::all_gather(Bytes out, Bytes in) {
  const Bytes own = piece(out, rank_, in.size());
  if (own.data() != in.data()) std::ranges::copy(in, own.begin());
  const size_t share = largest_part(out.size());
  const auto part = [&](size_t round, int rank) { return piece(piece(out, rank, in.size()), round, share); };
  run(out.size(), {divide_up(in.size(), share), part});
}

// Down the tree of topology.h, with `src` as its root. A rank passes one piece on while it receives the next.
void CpuCollectives::broadcast(Bytes data, int src) {
  const int place = (rank_ - src + size_) % size_;
  const std::vector<int> children = children_of(place, size_);
  const auto rank_at = [&](int position) { return (position + src) % size_; };
  for (size_t index = 0; index < divide_up(data.size(), kCopyBytes); ++index) {
    const Bytes bytes = piece(data, index, kCopyBytes);
    if (place != 0) mesh_.receive(rank_at(parent_of(place)), GlooMesh::kResult, bytes);
    mesh_.wait(mesh_.ticket());
    for (const int child : children | std::views::reverse)
      mesh_.send(rank_at(child), GlooMesh::kResult, bytes);
  }
  mesh_.wait(mesh_.ticket());
}

std::vector<CpuCollectives::Bytes> CpuCollectives::shared_blocks() const {
  std::vector<Bytes> blocks;
  for (int rank = 0; shared_.is_usable() && rank < size_; ++rank)
    blocks.emplace_back(shared_.block_of(rank), kSharedBytes);
  return blocks;
}

bool CpuCollectives::is_shared(size_t bytes) const { return shared_.is_usable() && bytes > kSmallestShared; }

size_t CpuCollectives::largest_part(size_t bytes) const {
  return is_shared(bytes) ? aligned_share(kSharedBytes, size_) : segment_;
}

void CpuCollectives::run(size_t bytes, const Plan& plan) {
  if (is_shared(bytes)) return run_shared(plan);
  size_ <= kMostFullyConnected ? run_direct(plan) : run_relayed(plan);
}

void CpuCollectives::combine(const Plan& plan, size_t round,
                             const std::function<const char*(int rank)>& received_from) const {
  if (!plan.combines) return;
  const Bytes own = plan.part(round, rank_);
  std::vector<const void*> inputs(size_);
  for (int rank = 0; rank < size_; ++rank) inputs[rank] = rank == rank_ ? own.data() : received_from(rank);
  kernels::cpu::combine(*plan.combines, plan.dtype, (plan.kept ? plan.kept(round) : own).data(), inputs,
                        std::ssize(own) / element_size(plan.dtype));
}

CpuCollectives::Bytes CpuCollectives::inbox(size_t round, int rank) {
  return piece(inboxes_, round % kRoundsInFlight * (size_ - 1) + rank - (rank > rank_ ? 1 : 0), segment_);
}

void CpuCollectives::run_direct(const Plan& plan) {
  const auto start = [&](size_t round) {
    for (const int other : others_) {
      if (!plan.combines) break;
      mesh_.receive(other, GlooMesh::kContribution,
                    inbox(round, other).first(plan.part(round, rank_).size()));
      mesh_.send(other, GlooMesh::kContribution, plan.part(round, other));
    }
    return mesh_.ticket();
  };

  GlooMesh::Ticket next = start(0);
  for (size_t round = 0; round < plan.rounds; ++round) {
    const GlooMesh::Ticket current = next;
    if (round + 1 < plan.rounds) next = start(round + 1);
    mesh_.wait(current);
    combine(plan, round, [&](int rank) { return inbox(round, rank).data(); });
    if (plan.kept) continue;
    for (const int other : others_) {
      mesh_.receive(other, GlooMesh::kResult, plan.part(round, other));
      mesh_.send(other, GlooMesh::kResult, plan.part(round, rank_));
    }
  }
  mesh_.wait(mesh_.ticket());
}

void CpuCollectives::run_relayed(const Plan& plan) {
  for (size_t round = 0; round < plan.rounds; ++round) {
    relay_.set_block_size(plan.part(round, 0).size());
    if (plan.combines) {
      for (const int other : others_) std::ranges::copy(plan.part(round, other), relay_.block_for(other));
      relay_.deliver();
      combine(plan, round, [&](int rank) { return relay_.block_from(rank); });
    }
    if (plan.kept) continue;
    std::ranges::copy(plan.part(round, rank_), relay_.block_from(rank_));
    relay_.spread();
    for (const int other : others_) {
      const Bytes part = plan.part(round, other);
      std::copy_n(relay_.block_from(other), part.size(), part.data());
    }
  }
}

// After the step with distance d, a rank has heard from the 2d - 1 ranks before it, directly or not.
void CpuCollectives::wait_for_all() {
  for (int distance = 1; distance < size_; distance *= 2) {
    mesh_.receive((rank_ - distance + size_) % size_, GlooMesh::kSignal, std::span(signals_).first(1));
    mesh_.send((rank_ + distance) % size_, GlooMesh::kSignal, std::span(signals_).last(1));
    mesh_.wait(mesh_.ticket());
  }
}

// `slot(a, b)` holds rank a's contribution to the part that b owns, and `slot(b, b)` holds b's result. A
// `wait_for_all` lies between writing a slot and reading it, and another between reading and rewriting it.
void CpuCollectives::run_shared(const Plan& plan) {
  const size_t share = aligned_share(kSharedBytes, size_);
  const auto slot = [&](int writer, int owner) { return shared_.block_of(writer) + owner * share; };
  for (size_t round = 0; round < plan.rounds; ++round) {
    if (plan.combines) {
      for (const int other : others_) std::ranges::copy(plan.part(round, other), slot(rank_, other));
    }
    wait_for_all();
    combine(plan, round, [&](int rank) { return slot(rank, rank_); });
    if (!plan.kept) std::ranges::copy(plan.part(round, rank_), slot(rank_, rank_));
    wait_for_all();
    if (plan.kept) continue;
    for (const int other : others_) {
      const Bytes part = plan.part(round, other);
      std::copy_n(slot(other, other), part.size(), part.data());
    }
  }
}

}  // namespace lockstep::detail
