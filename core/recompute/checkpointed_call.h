#pragma once

#include <lockstep/core/recompute/call_observer.h>

namespace lockstep::detail {

/// The ops of one checkpointed call. They are ordinary nodes, whose saved tensors keep their place in the
/// graph but have no storage. Those nodes own this object, so the call's inputs are freed with the last of
/// them.
class CheckpointedCall final : public Recomputable {
 public:
  /// Takes over the call that `observer` has watched, and drops what it saved.
  static std::shared_ptr<CheckpointedCall> make(CallObserver& observer, std::function<void()> function);

  void check() const override;
  void restore() override;

 private:
  /// Empty for a checkpoint within another: its function holds tensors that the outer one made, so it is
  /// dropped with those, and comes back when the outer one is restored.
  std::optional<ObservedCall> call_;
  std::shared_ptr<CheckpointedCall> outer_;  ///< while `call_` is empty
  std::vector<std::weak_ptr<OpNode>> nodes_;
  std::vector<std::weak_ptr<CheckpointedCall>> inner_;
};

}  // namespace lockstep::detail
