#include <lockstep/kernels/math/element.h>
#include <lockstep/optim/step/piece_gather.h>
#include <lockstep/optim/step/state_shards.h>

namespace lockstep::detail {
namespace {

/// State moves in batches of about this many elements, which is all that is ever whole at once.
constexpr int64_t kBatchElements = 4 << 20;

Tensor piece_in(const Tensor& whole, Piece piece) {
  return whole.view({whole.numel()}).slice(0, piece.begin, piece.begin + piece.size);
}

/// Calls `visit(parameter, state)` for each state tensor that has been made.
template <class Visitor>
void for_each_state(std::span<OptimizedParameter> parameters, const Visitor& visit) {
  for (OptimizedParameter& parameter : parameters) {
    for (ParameterState& state : parameter.state) {
      if (state.value.defined()) visit(*parameter.leaf, state);
    }
  }
}

}  // namespace

Piece StateShards::own_piece(const ParameterState& state) const {
  return state.sharding.piece_of(group_ ? group_->rank() : 0, state.shape.numel());
}

Shape StateShards::own_shape(const ParameterState& state) const {
  const int64_t size = own_piece(state).size;
  return size == state.shape.numel() ? state.shape : Shape{size};
}

void StateShards::join_group_of(std::span<const OptimizedParameter> parameters) {
  const auto sharded = std::ranges::find_if(
      parameters, [](const OptimizedParameter& parameter) { return parameter.leaf->shard.group != nullptr; });
  group_ = sharded != parameters.end() ? sharded->leaf->shard.group->shared_from_this() : nullptr;
}

Tensor StateShards::with_room_for_others(const ParameterState& state) const {
  const Tensor& own = state.value;
  Tensor whole = allocate("shard_optimizer", state.shape, own.dtype(), own.device());
  piece_in(whole, own_piece(state)).copy_(own.view({own.numel()}));
  return whole;
}

/// The states share a device and a dtype.
std::vector<Tensor> StateShards::wholes_of(std::span<const ParameterState* const> states) const {
  std::vector<Tensor> wholes;
  std::vector<PieceGather::Part> parts;
  for (const ParameterState* state : states) {
    const bool is_sharded = state->sharding.is_sharded();
    wholes.push_back(is_sharded ? with_room_for_others(*state) : state->value);
    if (is_sharded) parts.push_back(PieceGather::Part::of(wholes.back(), state->sharding));
  }
  if (!parts.empty()) PieceGather::gather(*group_, wholes.front().device(), parts);
  return wholes;
}

Tensor StateShards::gather(const ParameterState& state, const std::string& action) const {
  const auto modes = plain_modes();
  PieceGather pieces;
  Tensor whole;
  Tensor staging;
  // Ranks that have loaded different states disagree on the layout. If one has no room, all throw here, and
  // can try again.
  group_->run_on_all(
      concat(action, " (layout #", state.sharding.offset, '/', state.sharding.per_rank, ')'), [&] {
        whole = with_room_for_others(state);
        staging =
            pieces.prepare(*group_, whole.device(), std::array{PieceGather::Part::of(whole, state.sharding)});
      });
  finish_or_abandon(group(), [&] { pieces.run(*group_, staging); });
  return whole;
}

void StateShards::move(const Moves& moves, const StateShards& next, const char* rule_name) const {
  if (moves.empty()) return;
  const auto is_sharded = [](const auto& each) { return each.first->sharding.is_sharded(); };
  if (std::ranges::any_of(moves, is_sharded))
    group_->agree(concat("a step that first moves the sharded state of ", rule_name, " to new owners"), {});
  finish_or_abandon(group_ ? group() : next.group(), [&] {
    for (auto end = moves.begin(); end != moves.end();) {
      const auto first = end;
      const Tensor like = first->first->value;
      std::vector<const ParameterState*> batch;
      for (int64_t size = 0; end != moves.end() && size < kBatchElements; ++end) {
        const ParameterState& state = *end->first;
        if (state.value.dtype() != like.dtype() || state.value.device() != like.device()) break;
        batch.push_back(&state);
        size += state.shape.numel();
      }
      auto move = first;
      for (const Tensor& whole : wholes_of(batch)) {
        const auto& [state, sharding] = *move++;
        ParameterState moved{state->name, state->shape, {}, sharding};
        moved.value = piece_in(whole, next.own_piece(moved)).clone().view(next.own_shape(moved));
        *state = std::move(moved);
      }
    }
  });
}

void StateShards::reshard(std::span<OptimizedParameter> parameters, const char* rule_name) {
  StateShards next;
  next.join_group_of(parameters);
  Moves moves;
  int without_bucket = 0;
  for_each_state(parameters, [&](const Leaf& leaf, ParameterState& state) {
    // State leaves a group at once, gradient or not, since the ranks may go separate ways afterwards.
    const bool leaves_group = state.sharding.is_sharded() && leaf.shard.group != group();
    if (!leaves_group && (!leaf.has_grad() || state.sharding == leaf.shard.sharding)) return;
    const bool needs_owner =
        leaf.shard.group != nullptr && !leaf.shard.sharding.is_sharded();  // it is frozen
    moves.emplace_back(&state, needs_owner
                                   ? Sharding::whole_on(without_bucket++ % leaf.shard.group->world_size())
                                   : leaf.shard.sharding);
  });
  move(moves, next, rule_name);
  *this = std::move(next);
  if (moves.empty()) return;
  // What has stayed would keep alive the whole allocation that it was made in.
  finish_or_abandon(group(), [&] {
    for_each_state(parameters, [](const Leaf& /*leaf*/, ParameterState& state) {
      const Tensor& base = state.value.impl().base;
      if (base.defined() && base.numel() > state.value.numel()) state.value = state.value.clone();
    });
  });
}

void StateShards::plan_load(std::span<OptimizedParameter> parameters) {
  join_group_of(parameters);
  std::vector<ParameterState*> states;
  int64_t total = 0;
  for (OptimizedParameter& parameter : parameters) {
    for (ParameterState& state : parameter.state) {
      state.sharding = {};
      if (!group_ || !state.value.defined() || parameter.leaf->shard.group != group()) continue;
      state.sharding.offset = std::exchange(total, total + state.shape.numel());
      states.push_back(&state);
    }
  }
  for (ParameterState* state : states) state->sharding.per_rank = total / group_->world_size() + 1;
}

}  // namespace lockstep::detail
