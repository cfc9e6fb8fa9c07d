#pragma once

#include <mutex>

#include <lockstep/core/autograd/loss_scale.h>
#include <lockstep/core/autograd/node.h>
#include <lockstep/core/autograd/reducer.h>

namespace lockstep::detail {

/// The sum of the backward weights that some gradients have to be divided by.
struct WeightTotal {
  Tensor total;  ///< f64
};

/// Leaves that share a tally even if a backward reaches only some of them: an optimizer's parameters.
struct WeightGroup {
  std::shared_ptr<WeightTotal> tally = {};
  bool open = false;       ///< until a member's gradient is zeroed; the next weighted backward starts afresh
  bool temporary = false;  ///< of leaves in no optimizer, which leave it with their gradient
};

/// The weights behind a gradient that was summed over ranks, as f64 scalars. Without backward weights, each
/// rank counts as 1.
struct RankWeights {
  Tensor own_weight;
  Tensor total_weight;
  bool weighted = false;
};

/// What a tensor gains by `requires_grad_()`: its gradient, and all else that training keeps beside it.
struct Leaf : Node {
  explicit Leaf(const Tensor& tensor) : Node(Kind::Leaf, tensor) {}

  bool trainable() const { return requires_grad && !frozen; }
  /// Its name, or else `fallback`.
  std::string describe(const std::string& fallback) const { return name.empty() ? fallback : name; }

  /// After `grad` has been added to.
  void note_contribution(bool weighted);
  void clear_grad();
  /// `grad`, allocated if need be.
  const Tensor& grad_buffer();
  /// What `grad` has to be divided by, an f64 scalar, or else undefined.
  const Tensor& divisor() const;
  /// Turns a sum over ranks back into this rank's share of it, so that more can be added.
  void localize();

  std::string name;
  bool requires_grad = true;
  bool frozen = false;

  Tensor grad;  ///< may outlive `clear_grad`, so that its address is stable
  bool has_grad = false;
  std::shared_ptr<WeightTotal> tally;  ///< set while the gradient is a weighted sum
  std::shared_ptr<WeightGroup> cohort;
  std::vector<std::shared_ptr<LossScale>> scales;  ///< under which the gradient was computed

  Reducer* reducer = nullptr;            ///< set while a `DataParallel` of several ranks covers it
  bool local = false;                    ///< meant to differ between ranks
  std::optional<RankWeights> reduction;  ///< set while `grad` is the sum over all ranks

  Tensor copy;                ///< in 16 bits, for autocast
  uint64_t copy_version = 0;  ///< the version of the tensor that `copy` holds
  std::mutex copy_mutex;      ///< threads may share a model for inference

  HookOwner hook_owner;
};

/// Null unless `requires_grad_()` was called on the tensor.
inline Leaf* leaf_of(const Tensor& tensor) {
  Node* node = tensor.impl().node.get();
  return node != nullptr && node->kind == Node::Kind::Leaf ? static_cast<Leaf*>(node) : nullptr;
}

/// Casts `x`, the leaf's tensor, into its existing 16-bit copy.
void refresh_copy(Leaf& leaf, const Tensor& x);

/// Before a backward that reaches `leaves`: counts its weight, an optional f64 scalar, into their totals.
void add_weight(std::span<Leaf* const> leaves, const Tensor& weight);

}  // namespace lockstep::detail
