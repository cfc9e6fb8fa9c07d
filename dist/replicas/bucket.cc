#include <algorithm>

#include <lockstep/dist/replicas/bucket.h>
#include <lockstep/dist/replicas/bucket_layout.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/math/element.h>

namespace lockstep::detail {

bool Bucket::Slice::is_reduced() const {
  const Gradient& gradient = leaf->gradient;
  if (gradient.state() != Gradient::State::Reduced) return false;
  if (!gradient.is_weighted()) return true;
  const WeightTotal* total = gradient.own_total().get();
  return total == counted && (total == nullptr || version(total->sum) == counted_version);
}

Bucket::Bucket(std::vector<Slice> slices, bool bf16_compression)
    : slices_(std::move(slices)), scattered_(is_scattered(*slices_.front().leaf)) {
  const Device device = slices_.front().leaf->device;
  const DType dtype = kernels::compute_dtype(slices_.front().leaf->dtype);
  compress_ = bf16_compression && dtype == DType::F32;
  const ShardGroup* shards = slices_.front().leaf->shard.group;
  const int ranks = scattered_ ? shards->world_size() : 1;
  std::vector<int64_t> sizes;
  sizes.reserve(slices_.size());
  for (const Slice& slice : slices_) sizes.push_back(slice.leaf->shape.numel());
  const auto [offsets, per_rank] = lay_out_bucket(sizes, ranks);
  share_ = {scattered_ ? shards->rank() * per_rank : 0, per_rank};
  flat_ = allocate("DataParallel", ranks * per_rank, dtype, device);
  own_weights_ = allocate("DataParallel", std::ssize(slices_), DType::F64, device);
  total_weights_ = allocate("DataParallel", std::ssize(slices_), DType::F64, device);
  kernels::runtime(device).zero(data(flat_), byte_size(flat_));

  for (int64_t i = 0; i < std::ssize(slices_); ++i) {
    Slice& slice = slices_[i];
    Leaf& leaf = *slice.leaf;
    slice.grad = borrow(data<char>(flat_) + offsets[i] * element_size(dtype), leaf.shape, dtype, device,
                        flat_.impl().storage);
    slice.reduction = {.own = own_weights_[i], .total = total_weights_[i]};
    leaf.gradient.move_into(slice.grad);
    leaf.shard.bucket = slices_.front().member;
    if (scattered_) leaf.shard.sharding = {offsets[i], per_rank};
  }
}

bool Bucket::is_intact() const {
  return std::ranges::all_of(slices_, [&](const Slice& slice) {
    return slice.leaf->trainable() && slice.leaf->gradient.values().is_same(slice.grad) &&
           is_scattered(*slice.leaf) == scattered_;
  });
}

/// Writes this rank's weight for each slice. Neighbours nearly always share their total, so it is one write
/// for all.
void Bucket::record_weights() {
  for (size_t begin = 0, end = 0; begin < slices_.size(); begin = end) {
    const Slice& first = slices_[begin];
    const auto shares_weight = [&](const Slice& slice) {
      return slice.content == Content::Nothing ||
             (slice.content == first.content && slice.counted == first.counted);
    };
    while (end < slices_.size() && shares_weight(slices_[end])) ++end;
    const Tensor run = own_weights_.slice(0, static_cast<int64_t>(begin), static_cast<int64_t>(end));
    first.counted != nullptr ? run.copy_(first.counted->sum) : run.fill_(first.content == Content::Plain);
  }
  total_weights_.copy_(own_weights_);
}

void Bucket::start(Group& group) {
  bool weighted = false;
  for (Slice& slice : slices_) {
    slice.counted = nullptr;
    if (slice.content == Content::Nothing) continue;
    slice.reduction.weighted = slice.content == Content::Weighted;
    slice.leaf->gradient.begin_reduction(slice.reduction.weighted);
    if (!slice.reduction.weighted) continue;
    weighted = true;
    slice.counted = slice.leaf->gradient.own_total().get();
    if (slice.counted != nullptr) slice.counted_version = version(slice.counted->sum);
  }

  if (weighted) {
    record_weights();
    group.start_all_reduce(total_weights_);
  } else if (!weights_count_ranks_) {
    own_weights_.fill_(1);
    total_weights_.fill_(group.world_size());
  }
  weights_count_ranks_ = !weighted;
  if (compress_) on_wire_ = flat_.to(DType::BF16);
  const Tensor& wire = compress_ ? on_wire_ : flat_;
  scattered_ ? group.start_reduce_scatter(own_share(wire), wire, dist::ReduceOp::Sum)
             : group.start_all_reduce(wire);
}

Tensor Bucket::own_share(const Tensor& array) const {
  return array.slice(0, share_.begin, share_.begin + share_.size);
}

void Bucket::finish() {
  if (compress_) own_share(flat_).copy_(own_share(std::exchange(on_wire_, {})));
  for (const Slice& slice : slices_) {
    ++version(slice.grad);
    if (slice.content == Content::Nothing) continue;
    const LeafShard& shard = slice.leaf->shard;
    std::optional<Piece> piece;
    if (scattered_) piece = shard.sharding.piece_of(shard.group->rank(), slice.grad.numel());
    slice.leaf->gradient.finish_reduction(slice.reduction, piece);
  }
}

}  // namespace lockstep::detail
