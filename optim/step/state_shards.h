#pragma once

// A sharded optimizer keeps, of each state tensor, only the piece that this rank owns
// (core/autograd/sharding.h). The owners follow from the buckets, so they change when a parameter is frozen
// or a `DataParallel` ends. Each state tensor therefore records how it is sharded now, and moves to its new
// owners at its next step.
//
// The invariant: that record is the same on all ranks, so all of them decide on the same moves.

#include <lockstep/optim/step/rule.h>

namespace lockstep::detail {

class StateShards {
 public:
  /// Null if nothing is sharded. It stays after a `DataParallel` has ended, until the state is whole again.
  ShardGroup* group() const { return group_.get(); }
  /// The shape of this rank's `value` of `state`: flat, unless it is the whole.
  Shape own_shape(const ParameterState& state) const;
  Piece own_piece(const ParameterState& state) const;

  /// Collective, before a step: shards the state of each parameter that has a gradient as that parameter is.
  void reshard(std::span<OptimizedParameter> parameters, const char* rule_name);
  /// Before a load, when there may be no buckets yet: plans even shares, which the next step reshards.
  void plan_load(std::span<OptimizedParameter> parameters);
  /// Collective: the whole of a state tensor, on its device. `action` completes "rank 1 called ...".
  Tensor gather(const ParameterState& state, const std::string& action) const;

 private:
  using Moves = std::vector<std::pair<ParameterState*, Sharding>>;

  void join_group_of(std::span<const OptimizedParameter> parameters);
  /// A new tensor of the whole shape, in which only this rank's piece is filled in.
  Tensor with_room_for_others(const ParameterState& state) const;
  std::vector<Tensor> wholes_of(std::span<const ParameterState* const> states) const;
  /// To the ranks of `next`, which may be another group.
  void move(const Moves& moves, const StateShards& next, const char* rule_name) const;

  std::shared_ptr<ShardGroup> group_;
};

}  // namespace lockstep::detail
