#pragma once

// An all-reduce has a fixed cost, so one for each of a model's hundreds of small gradients would be slow, and
// copying them together would cost a pass. Instead the gradients live side by side in one array, where
// backward writes them and the optimizer reads them.
//
// The invariant: all ranks have the same buckets, with the same leaves in the same order.
//
// With `shard_optimizer` a bucket is *scattered*: a reduce-scatter leaves each rank the sum of only its share
// (bucket_layout.h). Parameters whose optimizer needs whole tensors have ordinary buckets even then.

#include <lockstep/core/autograd/leaf.h>

namespace lockstep::detail {

class Group;

/// A flat array that the gradients of several leaves live in, so that one all-reduce serves them all.
class Bucket {
 public:
  /// What the ranks hold for a leaf, taken together.
  enum class Content { Nothing, Plain, Weighted };

  struct Slice {
    Leaf* leaf = nullptr;
    size_t member = 0;  ///< the leaf's number, for the bucket's owner
    Content content = Content::Nothing;
    Tensor grad = {};
    RankWeights reduction = {};
    /// This rank's weight total when it was last reduced.
    const WeightTotal* counted = nullptr;
    uint64_t counted_version = 0;

    /// Whether the gradient is the sum over all ranks, and no backward has added to its weight since.
    bool is_reduced() const;
  };

  /// Moves the gradients in. The leaves share a device, a gradient dtype and `is_scattered`.
  Bucket(std::vector<Slice> slices, bool bf16_compression);
  /// Whether that leaf belongs in a scattered bucket.
  static bool is_scattered(const Leaf& leaf) {
    return leaf.shard.group != nullptr && leaf.shard.whole_tensor_rules == 0;
  }
  bool is_scattered() const { return scattered_; }

  std::span<Slice> slices() { return slices_; }
  std::span<const Slice> slices() const { return slices_; }
  /// Whether each leaf is still trainable, still keeps its gradient here, and still belongs here.
  bool is_intact() const;

  /// Starts to sum the slices whose `content` the ranks have agreed on.
  void start(Group& group);
  /// After `Group::join`: hands the sums to the leaves.
  void finish();

 private:
  void record_weights();
  /// The part of `flat_`, or of its compressed copy, whose sum this rank gets.
  Tensor own_share(const Tensor& array) const;

  std::vector<Slice> slices_;
  bool compress_;
  bool scattered_;
  Piece share_;  ///< this rank's, of `flat_`
  Tensor flat_;
  Tensor on_wire_;  ///< in place of `flat_`, while it travels compressed
  // Per slice, f64.
  Tensor own_weights_;
  Tensor total_weights_;
  bool weights_count_ranks_ = false;  ///< they hold 1 and the number of ranks
};

}  // namespace lockstep::detail
