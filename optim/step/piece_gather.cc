#include <map>
#include <numeric>

#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/kernels/runtime/dispatch.h>
#include <lockstep/optim/step/piece_gather.h>

namespace lockstep::detail {
namespace {

constexpr int64_t kPieceAlignment = 16;  // elements: a cache line, and whole vector accesses on a GPU
/// Up to this many elements, padding costs less than a further transfer would.
constexpr int64_t kFreePadding = 1 << 16;

/// Calls `visit(owner, piece)` for each piece that is not empty.
template <class Visitor>
void for_each_piece(const PieceGather::Part& part, const Visitor& visit) {
  const int64_t numel = part.whole.numel();
  if (numel == 0) return;
  for (int owner = part.sharding.owner_of(0); owner <= part.sharding.owner_of(numel - 1); ++owner)
    visit(owner, part.sharding.piece_of(owner, numel));
}

int64_t room_for(Piece piece) { return kernels::round_up(piece.size, kPieceAlignment); }

}  // namespace

// An all-gather needs equal shares. Where a few ranks own most, as with whole tensors, each broadcasts
// instead.
void PieceGather::lay_out(Parcel& parcel, int world_size) {
  std::vector<int64_t> loads(world_size);
  for (const Part* part : parcel.parts)
    for_each_piece(*part, [&](int owner, Piece piece) { loads[owner] += room_for(piece); });
  const int64_t total = std::reduce(loads.begin(), loads.end());
  const int64_t most = std::ranges::max(loads);
  parcel.is_even = most * world_size <= total + total / 4 + kFreePadding;
  parcel.starts = {0};
  for (const int64_t load : loads)
    parcel.starts.push_back(parcel.starts.back() + (parcel.is_even ? most : load));
}

kernels::CopyPieces PieceGather::add_rows(const Parcel& parcel, int rank, bool packs) {
  kernels::CopyPieces call{.dtype = parcel.dtype};
  std::vector<int64_t> next = parcel.starts;
  for (const Part* part : parcel.parts) {
    for_each_piece(*part, [&](int owner, Piece piece) {
      if ((owner == rank) != packs) return;
      void* staged = kernels::advance(data(staging_), parcel.dtype, next[owner]);
      void* placed = kernels::advance(data(part->whole), parcel.dtype, piece.begin);
      kernels::CopiedPiece row{.to = packs ? staged : placed,
                               .from = packs ? placed : staged,
                               .numel = piece.size,
                               .first_chunk = call.chunks};
      if (const Tensor& half = part->half_copy; half.defined() && !packs) {
        row.half_copy = kernels::advance(data(half), half.dtype(), piece.begin);
        row.is_bf16 = half.dtype() == DType::BF16 ? 1 : 0;
      }
      rows_.push_back(row);
      next[owner] += room_for(piece);
      call.chunks += kernels::ceil_div(piece.size, kernels::kChunk);
      ++call.size;
    });
  }
  return call;
}

void PieceGather::prepare(const ShardGroup& group, std::span<const Part> parts) {
  parcels_.clear();
  rows_.clear();
  if (parts.empty()) return;
  std::map<size_t, size_t> places;
  for (const Part& part : parts) {
    const auto [place, is_new] = places.emplace(part.parcel, parcels_.size());
    if (is_new) parcels_.push_back({part.whole.dtype()});
    parcels_[place->second].parts.push_back(&part);
  }
  int64_t bytes = 0;
  for (Parcel& parcel : parcels_) {
    lay_out(parcel, group.world_size());
    bytes = std::max<int64_t>(bytes, parcel.starts.back() * element_size(parcel.dtype));
  }
  const Device device = parts.front().whole.device();
  staging_ = allocate("shard_optimizer", bytes, DType::U8, device);
  for (Parcel& parcel : parcels_) {
    parcel.pack = add_rows(parcel, group.rank(), true);
    parcel.unpack = add_rows(parcel, group.rank(), false);
  }
  const kernels::CopiedPiece* row = table_.assign(device, rows_);
  for (Parcel& parcel : parcels_) {
    for (kernels::CopyPieces* call : {&parcel.pack, &parcel.unpack})
      call->pieces = std::exchange(row, row + call->size);
  }
}

void PieceGather::run(ShardGroup& group) {
  const Tensor staging = std::exchange(staging_, {});
  for (const Parcel& parcel : std::exchange(parcels_, {})) {
    const Device device = staging.device();
    const Tensor all =
        borrow(data(staging), parcel.starts.back(), parcel.dtype, device, staging.impl().storage);
    const auto share_of = [&](int rank) {
      return all.slice(0, parcel.starts[rank], parcel.starts[rank + 1]);
    };
    kernels::dispatch("shard_optimizer", device, parcel.pack);
    if (parcel.is_even) group.start_all_gather(all, share_of(group.rank()));
    for (int rank = 0; !parcel.is_even && rank < group.world_size(); ++rank) {
      if (parcel.starts[rank] < parcel.starts[rank + 1]) group.start_broadcast(share_of(rank), rank);
    }
    group.join();
    kernels::dispatch("shard_optimizer", device, parcel.unpack);
  }
}

}  // namespace lockstep::detail
