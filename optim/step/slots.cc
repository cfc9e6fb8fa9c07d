#include <unordered_set>

#include <lockstep/core/elementwise.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/dispatch.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/optim/step/slots.h>

namespace lockstep::detail {

std::vector<Tensor> distinct_leaves(const char* op, const std::vector<Tensor>& tensors) {
  std::vector<Tensor> result;
  std::unordered_set<const Leaf*> seen;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Leaf* leaf = tensors[i].defined() ? leaf_of(tensors[i]) : nullptr;
    if (leaf == nullptr) {
      fail(op, ": parameter ", i,
           " can never hold a gradient; it must be a tensor on which requires_grad_() was called, not a "
           "result computed from one");
    }
    if (seen.insert(leaf).second) result.push_back(tensors[i]);
  }
  return result;
}

void Slots::clear() {
  slots_.clear();
  chunks_ = local_chunks_ = 0;
  shards_ = nullptr;
}

kernels::Slot& Slots::add(const Leaf& leaf, std::optional<Piece> piece) {
  const TensorImpl& grad = leaf.gradient.values().impl();
  const int64_t numel = grad.shape.numel();
  const auto [begin, size] = piece.value_or(Piece{0, numel});
  if (piece) shards_ = leaf.shard.group;
  slots_.push_back({.grad = kernels::advance(data(leaf.gradient.values()), grad.dtype, begin),
                    .divisor = data<double>(leaf.gradient.divisor()),
                    .numel = size,
                    .first_chunk = chunks_,
                    .dtype = grad.dtype,
                    .skipped_chunks = begin / kernels::kChunk});
  const int64_t chunks = kernels::ceil_div(numel, kernels::kChunk);
  chunks_ += chunks;
  if (leaf.local) local_chunks_ += chunks;
  return slots_.back();
}

kernels::SlotTable Slots::upload(Device device, Reducer* sharing) {
  local_squares_ = sharing != nullptr ? allocate("step", {}, DType::F64, device) : Tensor();
  chunk_norms_.reserve(device, chunks_ * sizeof(double));
  return {.slots = table_.assign(device, slots_),
          .size = std::ssize(slots_),
          .chunks = chunks_,
          .chunk_norms = chunk_norms_.data<double>(),
          .local_chunks = sharing != nullptr ? local_chunks_ : 0,
          .local_squares = data<double>(local_squares_)};
}

void Slots::measure(const char* op, const kernels::SlotTable& table, Device device, Reducer* sharing) {
  kernels::dispatch(op, device, kernels::ChunkNorms{table});
  if (shards_ != nullptr) {
    // Each chunk's norm is 0 on all but its owner, or the same on all. So the ranks end up with the very
    // numbers that an unsharded step would have.
    shards_->start_max(borrow(table.chunk_norms, chunks_ - local_chunks_, DType::I64, device));
    shards_->join();
  }
  if (sharing == nullptr) return;
  const Tensor norms = borrow(table.chunk_norms + chunks_ - local_chunks_, local_chunks_, DType::F64, device);
  sharing->share(local_squares_.copy_(square(norms).sum()));
}

void Slots::note_joint_norms(std::span<Leaf* const> leaves, Device device) const {
  Tensor norms;
  for (size_t i = 0; i < slots_.size(); ++i) {
    Gradient& gradient = leaves[i]->gradient;
    if (!gradient.is_partial() || gradient.scales().empty()) continue;
    if (!norms.defined()) norms = borrow(chunk_norms_.data(), chunks_, DType::F64, device).clone();
    gradient.note_joint_norms(
        norms.slice(0, slots_[i].first_chunk, i + 1 < slots_.size() ? slots_[i + 1].first_chunk : chunks_));
  }
}

}  // namespace lockstep::detail
