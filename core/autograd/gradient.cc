#include <algorithm>

#include <lockstep/core/autograd/gradient.h>
#include <lockstep/core/tensor/map.h>

namespace lockstep::detail {

Gradient::State Gradient::own_state() const {
  if (state_ != State::Reduced) return state_;
  if (!ranks_.weighted) return State::Sum;
  // A rank without a weight has no share of a whole sum.
  return total_.get() || piece_ ? State::WeightedSum : State::Empty;
}

const Tensor& Gradient::divisor() const {
  static const Tensor none;
  if (state_ == State::Reduced) return ranks_.total;
  return state_ == State::WeightedSum && total_.get() ? total_.get()->sum : none;
}

LossScale* Gradient::scale_without_step() const {
  LossScale* scale = scales_.empty() || is_spoiled() ? nullptr : latest_scale().get();
  return scale != nullptr && scale->steps == steps_of_scale_ ? scale : nullptr;
}

const Tensor& Gradient::buffer() {
  if (!values_.defined())
    values_ =
        allocate("backward", leaf_.shape, kernels::compute_dtype(leaf_.dtype), leaf_.device, leaf_.format);
  values_.impl().storage->is_gradient = true;
  return values_;
}

void Gradient::note_contribution(bool weighted) {
  known_version_ = ++version(values_);
  spoiled_ = false;
  if (weighted && !total_.get()) total_ = group_->total;
  if (is_empty()) state_ = weighted ? State::WeightedSum : State::Sum;
}

void Gradient::note_scale(const std::shared_ptr<LossScale>& scale) {
  if (std::ranges::find(scales_, scale) == scales_.end()) scales_.push_back(scale);
  latest_scale_ = scale;
  steps_of_scale_ = scale->steps;
}

void Gradient::assign(const Tensor& gradient) {
  buffer().copy_(gradient);
  state_ = State::Sum;
  spoiled_ = false;
  total_ = {};
  forget_piece();
}

void Gradient::clear(bool ends_accumulation) {
  if (group_ && ends_accumulation && !is_empty()) group_->open = false;
  if (group_ && group_->temporary) group_ = nullptr;
  state_ = State::Empty;
  spoiled_ = false;
  total_ = {};
  ranks_ = {};
  forget_piece();
  scales_.clear();
}

void Gradient::release_buffer() {
  if (is_empty()) values_ = {};
}

void Gradient::move_into(const Tensor& memory) {
  take_own_share();
  if (!is_empty()) memory.copy_(values_);
  values_ = memory;
  known_version_ = version(values_);
  buffer();
}

void Gradient::relocate() {
  take_own_share();
  if (is_empty()) return release_buffer();
  values_ = values_.to(leaf_.device).to(kernels::compute_dtype(leaf_.dtype)).to(leaf_.format);
  known_version_ = version(values_);
  if (WeightTotal* total = total_.get().get()) total->sum = total->sum.to(leaf_.device);
  buffer();
}

std::shared_ptr<WeightTotal> Gradient::own_total() const {
  return total_.get() || !group_ ? total_.get() : group_->current();
}

void Gradient::begin_reduction(bool weighted) {
  take_own_share();
  if (is_empty() && values_.numel() > 0)
    kernels::runtime(leaf_.device).zero(data(values_), byte_size(values_));
  if (weighted) total_ = own_total();
}

void Gradient::finish_reduction(const RankWeights& weights, std::optional<Piece> piece) {
  state_ = State::Reduced;
  ranks_ = weights;
  piece_ = piece;
  joint_norms_ = {};
}

void Gradient::forget_piece() {
  piece_.reset();
  joint_norms_ = {};
}

void Gradient::take_own_share() {
  if (state_ != State::Reduced) return;
  const auto modes = plain_modes();
  if (own_state() == State::Empty) {
    scales_.clear();
  } else if (piece_) {
    const Tensor flat = values_.view({values_.numel()});
    flat.slice(0, 0, piece_->begin).zero_();
    flat.slice(0, piece_->begin + piece_->size, flat.numel()).zero_();
    known_version_ = version(values_);
  } else {
    values_.mul_(map<formula::DivOrZero>("backward", {ranks_.own, ranks_.total}, values_.dtype()));
    known_version_ = version(values_);
  }
  state_ = own_state();
}

}  // namespace lockstep::detail
