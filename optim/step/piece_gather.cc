#include <numeric>

#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/kernels/runtime/dispatch.h>
#include <lockstep/optim/step/piece_gather.h>

namespace lockstep::detail {
namespace {

// All in elements.
constexpr int64_t kRoundSize = 8 << 20;  // holds a bucket of the default size
/// A transfer's fixed cost is about that of sending this many, so a rank's share of a round is never smaller.
constexpr int64_t kTransferCost = 1 << 16;

int64_t room_for(Piece piece) { return kernels::round_up(piece.size, kPieceAlignment); }

}  // namespace

PieceGather::Part PieceGather::Part::of(const Tensor& whole, Sharding sharding) {
  return {data(whole), whole.numel(), whole.dtype(), sharding};
}

PieceGather::Round PieceGather::plan_round(PiecesByOwner& waiting, int world_size) const {
  Round round{waiting.begin()->second.front().part->dtype};
  const auto owners = std::ssize(waiting);
  const int64_t most_per_owner =
      shared_blocks_.empty() ? std::max<int64_t>(kRoundSize / owners / kTransferCost, 1) * kTransferCost
                             : std::ssize(shared_blocks_.front()) / element_size(round.dtype);
  std::vector<int64_t> loads(world_size);
  for (auto& [owner, pieces] : waiting) {
    while (!pieces.empty() && loads[owner] < most_per_owner) {
      Piece& rest = pieces.front().piece;
      const Piece taken{rest.begin, std::min(rest.size, most_per_owner - loads[owner])};
      round.pieces.push_back({pieces.front().part, taken, owner});
      loads[owner] += room_for(taken);
      rest = {rest.begin + taken.size, rest.size - taken.size};
      if (rest.size == 0) pieces.pop_front();
    }
  }
  std::erase_if(waiting, [](const auto& entry) { return entry.second.empty(); });

  // An all-gather needs equal shares. Where that would be mostly padding, as when a few ranks own whole
  // tensors, each owner broadcasts instead.
  const int64_t total = std::reduce(loads.begin(), loads.end());
  const int64_t most = std::ranges::max(loads);
  round.is_even = most * world_size <= total + total / 4 + owners * kTransferCost;
  round.starts = {0};
  for (const int64_t load : loads)
    round.starts.push_back(round.starts.back() + (round.is_even ? most : load));
  return round;
}

kernels::CopyPieces PieceGather::add_rows(const Round& round, int rank, bool packs, const Tensor& staging) {
  kernels::CopyPieces call{.dtype = round.dtype};
  std::vector<int64_t> filled(round.starts.size());
  for (const auto& [part, piece, owner] : round.pieces) {
    if ((owner == rank) != packs) continue;
    void* share = shared_blocks_.empty() ? kernels::advance(data(staging), round.dtype, round.starts[owner])
                                         : shared_blocks_[owner].data();
    void* staged = kernels::advance(share, round.dtype, filled[owner]);
    void* placed = kernels::advance(part->whole, round.dtype, piece.begin);
    kernels::CopiedPiece row{.to = packs ? staged : placed,
                             .from = packs ? placed : staged,
                             .numel = piece.size,
                             .first_chunk = call.chunks};
    if (part->half_copy != nullptr && !packs) {
      row.half_copy = kernels::advance(part->half_copy, part->half_dtype, piece.begin);
      row.is_bf16 = part->half_dtype == DType::BF16 ? 1 : 0;
    }
    rows_.push_back(row);
    filled[owner] += room_for(piece);
    call.chunks += kernels::ceil_div(piece.size, kernels::kChunk);
    ++call.size;
  }
  return call;
}

Tensor PieceGather::prepare(const ShardGroup& group, Device device, std::span<const Part> parts) {
  rounds_.clear();
  rows_.clear();
  shared_blocks_ = device.is_cpu() ? group.shared_blocks() : std::vector<std::span<char>>();
  std::map<size_t, PiecesByOwner> buckets;
  for (const Part& part : parts) {
    if (part.numel == 0) continue;
    const int last = part.sharding.owner_of(part.numel - 1);
    for (int owner = part.sharding.owner_of(0); owner <= last; ++owner)
      buckets[part.bucket][owner].push_back({&part, part.sharding.piece_of(owner, part.numel), owner});
  }
  int64_t bytes = 0;
  for (auto& [bucket, waiting] : buckets) {
    while (!waiting.empty()) {
      const Round& round = rounds_.emplace_back(plan_round(waiting, group.world_size()));
      bytes = std::max<int64_t>(bytes, round.starts.back() * element_size(round.dtype));
    }
  }
  if (rounds_.empty()) return {};

  Tensor staging;
  if (shared_blocks_.empty()) staging = allocate("shard_optimizer", bytes, DType::U8, device);
  for (Round& round : rounds_) {
    round.pack = add_rows(round, group.rank(), true, staging);
    round.unpack = add_rows(round, group.rank(), false, staging);
  }
  const kernels::CopiedPiece* row = table_.assign(device, rows_);
  for (Round& round : rounds_) {
    for (kernels::CopyPieces* call : {&round.pack, &round.unpack})
      call->pieces = std::exchange(row, row + call->size);
  }
  return staging;
}

void PieceGather::run_shared(ShardGroup& group) const {
  if (!rounds_.empty()) group.pass_shared_blocks(0);
  for (const Round& round : rounds_) {
    kernels::dispatch("shard_optimizer", Device::cpu(), round.pack);
    group.pass_shared_blocks(round.starts.back() / group.world_size() * element_size(round.dtype));
    kernels::dispatch("shard_optimizer", Device::cpu(), round.unpack);
    group.pass_shared_blocks(0);
  }
}

void PieceGather::run(ShardGroup& group, const Tensor& staging) const {
  if (!shared_blocks_.empty()) return run_shared(group);
  for (const Round& round : rounds_) {
    const Device device = staging.device();
    const Tensor all =
        borrow(data(staging), round.starts.back(), round.dtype, device, staging.impl().storage);
    const auto share_of = [&](int rank) { return all.slice(0, round.starts[rank], round.starts[rank + 1]); };
    kernels::dispatch("shard_optimizer", device, round.pack);
    if (round.is_even) group.start_all_gather(all, share_of(group.rank()));
    for (int rank = 0; !round.is_even && rank < group.world_size(); ++rank) {
      if (round.starts[rank] < round.starts[rank + 1]) group.start_broadcast(share_of(rank), rank);
    }
    group.join();
    kernels::dispatch("shard_optimizer", device, round.unpack);
  }
}

void PieceGather::gather(ShardGroup& group, Device device, std::span<const Part> parts) {
  PieceGather once;
  once.run(group, once.prepare(group, device, parts));
}

}  // namespace lockstep::detail
