#pragma once

// Keeps the ranks' loss scales equal. A step changes them alike on all ranks, since all see the same
// gradients. They differ only where one rank has acted alone: it was made or loaded with another value, or it
// has met an overflow outside a step (core/autograd/loss_scale.h). Its report then says so, and all ranks
// take the lowest values.

#include <memory>
#include <span>
#include <vector>

#include <lockstep/core/autograd/leaf.h>
#include <lockstep/dist/replicas/report.h>

namespace lockstep::detail {

/// The loss scales that one collective call concerns, in an order that all ranks share.
class SharedScales {
 public:
  /// For a sync backward. `scale` may be null.
  explicit SharedScales(const std::shared_ptr<LossScale>& scale = {});
  /// For a step. A rank without gradients of its own goes by the scales that it used before.
  explicit SharedScales(std::span<Leaf* const> leaves);

  void describe(Report::Scales& report) const;
  /// Adds another rank's report to `all`, or throws `MismatchError`.
  static void merge(const char* op, Report::Scales& all, const Report::Scales& other, int rank);

  /// Collective, with the merged reports.
  void equalize(Group& group, const Report::Scales& all, Device device) const;
  /// After a step's reduction: links the gradients that came from other ranks to their scales, so that the
  /// step adjusts those here too.
  void adopt(std::span<Leaf* const> leaves, const Report::Scales& all) const;

 private:
  std::vector<std::shared_ptr<LossScale>> scales_;
  bool is_used_ = false;  ///< by a gradient of this rank's own
};

}  // namespace lockstep::detail
