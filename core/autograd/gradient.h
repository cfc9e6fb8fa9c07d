#pragma once

// The gradient of one leaf, on its way from backward through the ranks' reduction to the optimizer's step.
//
// The invariant: unless the state is `Empty`, the true gradient is `values() / divisor()`, in fp32 or wider
// and with no loss scale in it. The division is left to whoever uses the gradient, so it costs no pass of its
// own.
//
//   Empty --backward--> Sum or WeightedSum --reduction--> Reduced --clear--> Empty
//                              ^----------take_own_share-----'
//
// The one exception is a gradient that `is_partial`: a sharded reduction (sharding.h) leaves each rank the
// sum of only the piece that it owns.

#include <lockstep/core/autograd/loss_scale.h>
#include <lockstep/core/autograd/node.h>
#include <lockstep/core/autograd/sharding.h>
#include <lockstep/core/autograd/weight_total.h>

namespace lockstep::detail {

/// The weights behind a gradient that was summed over ranks, as f64 scalars. Without backward weights, each
/// rank counts as 1.
struct RankWeights {
  Tensor own;
  Tensor total;
  bool weighted = false;
};

class Gradient {
 public:
  enum class State {
    Empty,        ///< a buffer may remain, with stale contents, so that its address is stable
    Sum,          ///< of this rank's backward calls; there is no divisor
    WeightedSum,  ///< of this rank's weighted backward calls; the divisor is their total weight
    Reduced,      ///< the sum over all ranks; the divisor is the total of all ranks' weights
  };

  /// `leaf` gives the shape, dtype and device, and outlives this.
  explicit Gradient(const Node& leaf) : leaf_(leaf) {}

  State state() const { return state_; }
  /// The state that `take_own_share` would leave.
  State own_state() const;
  bool is_empty() const { return state_ == State::Empty; }
  bool is_weighted() const {
    return state_ == State::Reduced ? ranks_.weighted : state_ == State::WeightedSum;
  }
  const Tensor& values() const { return values_; }
  /// An f64 scalar, or undefined for 1.
  const Tensor& divisor() const;
  /// The loss scales that it was computed under, which the step adjusts.
  const std::vector<std::shared_ptr<LossScale>>& scales() const { return scales_; }
  /// The last of those, even if the gradient has been cleared since. May be null.
  std::shared_ptr<LossScale> latest_scale() const { return latest_scale_.lock(); }
  /// That scale, if no step has adjusted it since this gradient was computed. Otherwise null.
  LossScale* scale_without_step() const;

  /// Whether the user has written it in place since the last backward, as with `grad().zero_()`.
  bool is_edited() const { return state_ == State::Sum && version(values_) != known_version_; }
  /// Whether it must not be used: it holds a part of a backward that failed, or it `has_lost_pieces`.
  bool is_spoiled() const { return spoiled_ && !is_edited(); }

  /// Whether it holds a piece of a sum over ranks, whose other pieces are on the others. If it is still
  /// `Reduced`, its other elements mean nothing. After `take_own_share`, only the sum of all ranks'
  /// `values()` does.
  bool is_partial() const { return piece_.has_value(); }
  const std::optional<Piece>& piece() const { return piece_; }
  /// Set at times for a partial sum: a tensor that is finite only if all ranks' pieces are. If the gradient
  /// is dropped without a step, that lets all ranks adjust its loss scale alike, as they would for a whole
  /// sum.
  const Tensor& joint_norms() const { return joint_norms_; }

  /// Whether it holds, or has been summed with, a piece whose counterparts on other ranks are gone.
  bool has_lost_pieces() const { return spoiled_ && lost_pieces_; }

  // Writing.

  /// `values()`, allocated if need be, for a kernel that overwrites an empty gradient and adds to any other.
  const Tensor& buffer();
  /// After such a kernel. If it is `weighted`, a `BackwardWeight` must have been applied.
  void note_contribution(bool weighted);
  void note_scale(const std::shared_ptr<LossScale>& scale);
  /// Does nothing if it is empty.
  void spoil(bool lost_pieces = false) {
    spoiled_ = !is_empty();
    lost_pieces_ = lost_pieces;
  }
  /// Replaces it by a true gradient. The loss scales stay, so that an overflow still reaches them.
  void assign(const Tensor& gradient);
  /// With `ends_accumulation`, the next weighted backward starts a new total for the whole group.
  void clear(bool ends_accumulation);

  // Its memory.

  /// Does nothing unless it is empty.
  void release_buffer();
  /// Lives in `memory` from now on, such as a slice of a bucket.
  void move_into(const Tensor& memory);
  /// Follows the leaf to its new device and dtype.
  void relocate();

  // Weights.

  const std::shared_ptr<TotalGroup>& group() const { return group_; }
  void join(std::shared_ptr<TotalGroup> group) { group_ = std::move(group); }
  /// The total of this rank's backward calls, including those that reached only others of its group. May be
  /// null.
  std::shared_ptr<WeightTotal> own_total() const;

  // Several ranks.

  /// Makes `values()` this rank's share, ready to be summed over the ranks: zeros if it has none.
  void begin_reduction(bool weighted);
  /// `values()` now holds that sum, or only a `piece` of it.
  void finish_reduction(const RankWeights& weights, std::optional<Piece> piece);
  /// The other ranks' pieces have been written into `values()`.
  void note_gathered() { forget_piece(); }
  void note_joint_norms(const Tensor& norms) { joint_norms_ = norms; }
  /// Turns a sum over ranks back into a part of it, in proportion to this rank's weight, so that more can be
  /// added and the next reduction is right. With weights 1 and 3 and a sum of 8, the ranks get 2 and 6. Of a
  /// partial sum, each rank keeps its piece and has zeros elsewhere.
  void take_own_share();

 private:
  void forget_piece();

  const Node& leaf_;
  State state_ = State::Empty;
  Tensor values_;
  TotalInUse total_;   ///< in `WeightedSum` and `Reduced`, if this rank has had a weight
  RankWeights ranks_;  ///< in `Reduced`
  std::optional<Piece> piece_;
  Tensor joint_norms_;
  std::shared_ptr<TotalGroup> group_;
  std::vector<std::shared_ptr<LossScale>> scales_;
  std::weak_ptr<LossScale> latest_scale_;
  int64_t steps_of_scale_ = 0;  ///< `LossScale::steps` when that scale was noted
  uint64_t known_version_ = 0;  ///< of `values_`, after the library last wrote them
  bool spoiled_ = false;
  bool lost_pieces_ = false;  ///< why it is spoiled
};

}  // namespace lockstep::detail
