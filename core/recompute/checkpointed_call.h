#pragma once

#include <lockstep/core/recompute/call_observer.h>

namespace lockstep::detail {

/// The ops of one checkpointed call. They are ordinary nodes, whose saved tensors keep their place in the
/// graph but have no storage. Those nodes own the segment, so its inputs are freed with the last of them.
class CheckpointedCall : public std::enable_shared_from_this<CheckpointedCall> {
 public:
  /// Takes over the call that `observer` has watched, and drops what it saved.
  static std::shared_ptr<CheckpointedCall> make(CallObserver& observer, std::function<void()> function);

  /// Refuses what would stop `restore`, as far as that is known without running the function.
  void check() const;
  /// Calls the function again, and hands their saved tensors back to the nodes that are `due`.
  void restore();

 private:
  /// The recipe of an inner checkpoint holds tensors that the outer one made, so it is dropped and restored
  /// too.
  std::optional<ObservedCall> call_;
  std::shared_ptr<CheckpointedCall> outer_;  ///< while there is no recipe
  std::vector<std::weak_ptr<OpNode>> nodes_;
  std::vector<std::weak_ptr<CheckpointedCall>> inner_;
};

}  // namespace lockstep::detail
