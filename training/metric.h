#pragma once

#include <lockstep/dist/process_group.h>

namespace lockstep::training {

/// A mean over the items of all batches and ranks, such as a loss or an accuracy. It keeps a sum and a count
/// in f64, so batches of different sizes weigh what they should.
class Metric {
 public:
  /// Over the ranks of `group`. With `dist::ProcessGroup()` it is this process's own.
  explicit Metric(dist::ProcessGroup group);

  // Adding keeps no graph, and neither communicates nor waits for the device.

  /// Each element is one item: `accuracy.add(predictions == labels)`.
  void add(const TensorOrScalar& values);
  /// `mean` covers `count` items, like a loss and its `weight` in `backward`. Both are numbers or have one
  /// element. A count of 0 adds nothing, even if the mean is NaN.
  void add(const TensorOrScalar& mean, const TensorOrScalar& count);
  /// Forgets this rank's items.
  void reset();

  /// Collective: the mean, with the same bits on every rank. NaN without items.
  double compute() const;
  /// Collective: the number of items.
  double count() const;

  /// Collective: every rank's sum and count, so that any one rank's state restores them all.
  StateDict state_dict() const;
  /// Every rank loads the same state, which may come from another world size.
  void load_state_dict(const StateDict& state);

 private:
  void accumulate(const TensorOrScalar& sum, const TensorOrScalar& count);
  Tensor gather(bool summed) const;

  dist::ProcessGroup group_;
  Tensor sum_;
  Tensor count_;
};

}  // namespace lockstep::training
