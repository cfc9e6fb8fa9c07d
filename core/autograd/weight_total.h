#pragma once

// A backward can have a weight, such as the number of tokens in its batch, and the true gradient is then the
// weighted mean over all backwards since the last `zero_grad`. We keep the weighted sum and the total weight
// apart, and divide only when the gradient is used:
//
//   backward with weight 3 and gradient 2   sum 6,  total 3
//   backward with weight 1 and gradient 10  sum 16, total 4   the true gradient is 4
//
// The parameters of one optimizer share their total. A backward that misses one of them counts as a gradient
// of zero for it, and so must still count in its total.

#include <span>

#include <lockstep/core/tensor.h>

namespace lockstep::detail {

class Gradient;
struct Leaf;

struct WeightTotal {
  Tensor sum;         ///< an f64 scalar
  int64_t users = 0;  ///< how many `TotalInUse` refer to it
};

/// Says that a gradient, or a backward that is running, depends on a total. May be empty.
class TotalInUse {
 public:
  TotalInUse(std::shared_ptr<WeightTotal> total = {}) : total_(std::move(total)) {
    if (total_) ++total_->users;
  }
  TotalInUse(TotalInUse&&) = default;
  TotalInUse& operator=(TotalInUse other) noexcept {
    total_.swap(other.total_);
    return *this;
  }
  ~TotalInUse() {
    if (total_) --total_->users;
  }

  const std::shared_ptr<WeightTotal>& get() const { return total_; }

 private:
  std::shared_ptr<WeightTotal> total_;
};

/// The gradients that share a total: those of one optimizer, or of one accelerator.
struct TotalGroup {
  /// The total that the next backward adds to. Null if that backward starts a new one.
  std::shared_ptr<WeightTotal> current() const { return open && total->users > 0 ? total : nullptr; }

  std::shared_ptr<WeightTotal> total = {};
  bool open = false;       ///< from a weighted backward until a member's gradient is cleared
  bool temporary = false;  ///< made for leaves that are in no optimizer; each leaves it when it is cleared
};

/// A group in which a backward's weight counts even if the backward reaches none of its gradients.
struct ExtraGroup {
  TotalGroup* group = nullptr;
  Device device = {};  ///< of those gradients
};

/// What one backward does to the totals. It is worked out first and applied later, so that the ranks can
/// agree on the backward, or refuse it, in between.
class BackwardWeight {
 public:
  /// `weight` is an f64 scalar, or undefined for a backward without one. Refuses to mix the two kinds.
  BackwardWeight(std::span<Leaf* const> targets, Tensor weight, const ExtraGroup& extra);

  const Tensor& weight() const { return weight_; }
  /// Whether `apply` changes that gradient's total, as it can for one that the backward does not reach.
  bool changes(const Gradient& gradient) const;
  /// The totals are in use from then on, for as long as this object lives.
  void apply();

 private:
  std::span<Leaf* const> targets_;
  Tensor weight_;
  ExtraGroup missed_;                ///< the extra group, if no target is in it
  std::vector<TotalGroup*> groups_;  ///< each once
  std::vector<WeightTotal*> added_to_;
  std::vector<TotalInUse> in_use_;
};

}  // namespace lockstep::detail
