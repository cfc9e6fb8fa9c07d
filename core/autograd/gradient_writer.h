#pragma once

#include <lockstep/core/autograd/leaf.h>
#include <lockstep/kernels/calls/update.h>

namespace lockstep::detail {

/// Adds one backward's gradients to their leaves. The one kernel that does so also divides by the loss scale
/// and multiplies by the weight. Where small ones can share a launch, they wait here and go together.
class GradientWriter {
 public:
  /// Both are optional; a weight must have been applied by a `BackwardWeight`.
  GradientWriter(std::shared_ptr<LossScale> scale, Tensor weight)
      : scale_(std::move(scale)), weight_(std::move(weight)) {}

  /// Adds gradient * weight / scale, by the next `flush`.
  void add(Leaf& leaf, const Tensor& gradient);
  void flush();
  /// Before anything else uses that leaf's gradient.
  void flush(const Leaf& leaf);

 private:
  std::shared_ptr<LossScale> scale_;
  Tensor weight_;
  std::vector<kernels::Accumulate> waiting_;
  std::vector<Tensor> gradients_;  ///< keeps the memory of those that wait
};

}  // namespace lockstep::detail
