#include <algorithm>

#include <lockstep/core/autograd/engine.h>
#include <lockstep/core/creation.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/accelerator/accumulation_window.h>

namespace lockstep::detail {
namespace {

/// Changes whenever a backward counts its weight, which it does just before it writes the first gradient.
std::pair<const WeightTotal*, uint64_t> progress_of(const WeightGroup& group) {
  return {group.total.get(), group.total ? version(group.total->sum) : 0};
}

Tensor scalar_leaf(Device device) { return zeros({}, {.device = device}).requires_grad_(); }

}  // namespace

AccumulationWindow::AccumulationWindow(int64_t length, std::shared_ptr<LossScale> scale, Reducer* reducer)
    : length_(length), scale_(std::move(scale)), reducer_(reducer) {}

AccumulationWindow::~AccumulationWindow() {
  if (!is_empty()) end();
  for (const Member& member : members_) {
    Gradient& gradient = leaf_of(member.tensor)->gradient;
    if (gradient.group() == weight_group_) gradient.join(member.own_weight_group);
  }
}

void AccumulationWindow::add(const std::vector<Tensor>& parameters) {
  for (const Tensor& parameter : parameters) {
    if (leaves_.insert(leaf_of(parameter)).second) members_.push_back({parameter, nullptr});
  }
}

/// At the start of each window, because an optimizer made since then has put them in a weight group of its
/// own.
void AccumulationWindow::join_weight_group() {
  for (Member& member : members_) {
    Gradient& gradient = leaf_of(member.tensor)->gradient;
    if (gradient.group() != weight_group_) member.own_weight_group = gradient.group();
    gradient.join(weight_group_);
  }
}

/// Breadth first, since the last layer's parameters are nearly always within a few nodes of the loss.
bool AccumulationWindow::reaches_member(const Tensor& loss, const std::vector<Tensor>& inputs) const {
  if (!loss.requires_grad()) return false;
  std::vector<const Node*> nodes{loss.impl().node.get()};
  std::unordered_set<const Node*> seen;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (nodes[i]->kind == Node::Kind::Leaf) {
      const auto* leaf = static_cast<const Leaf*>(nodes[i]);
      const auto is_it = [&](const Tensor& input) { return leaf_of(input) == leaf; };
      if (leaves_.contains(leaf) && leaf->trainable() &&
          (inputs.empty() || std::ranges::any_of(inputs, is_it)))
        return true;
    } else if (nodes[i]->kind == Node::Kind::Op) {
      for (const auto& input : static_cast<const OpNode*>(nodes[i])->inputs) {
        if (input && seen.insert(input.get()).second) nodes.push_back(input.get());
      }
    }
  }
  return false;
}

void AccumulationWindow::count_weight(const TensorOrScalar& weight, Device device) {
  if (!stand_in_.defined()) stand_in_ = scalar_leaf(device);
  leaf_of(stand_in_)->gradient.join(weight_group_);
  run_backward(stand_in_, {.weight = weight}, nullptr);
}

void AccumulationWindow::check_room() const {
  if (spoiled_) {
    fail(
        "backward: an earlier backward of this window failed part of the way; call the accelerator's "
        "zero_grad() to drop the window");
  }
  if (full_) {
    fail("backward: the accumulation window is full after ", count_, count_ == 1 ? " call" : " calls",
         "; call the accelerator's step() or zero_grad() first. For several losses of one micro-batch, make "
         "one backward of their sum");
  }
  if (count_ > 0 && !weight_group_->open) {
    fail(
        "backward: a gradient was cleared in mid-window, so the earlier micro-batches would be lost; leave "
        "out the model's or optimizer's zero_grad(), since the accelerator's step() clears all gradients");
  }
}

void AccumulationWindow::backward(const Tensor& loss, BackwardOptions options, bool is_last) {
  check_room();
  if (!loss.defined()) fail("backward: the loss is an undefined tensor");
  if (count_ == 0) join_weight_group();
  if (!options.weight.defined()) options.weight = 1;
  const bool fills = options.sync || is_last || count_ + 1 == length_;
  // On one rank, a sync backward would join whichever other group the thread trains in.
  options.sync = fills && reducer_ != nullptr;

  const auto before = progress_of(*weight_group_);
  try {
    // A micro-batch whose loss reaches no parameter still has items that count in the mean, and its rank
    // still has to take part in the reduction.
    if (!reaches_member(loss, options.inputs))
      count_weight(options.weight, members_.empty() ? loss.device() : members_.front().tensor.device());
    if (!loss.requires_grad()) options.gradient = {};
    run_backward(loss.requires_grad() ? loss : scalar_leaf(stand_in_.device()), options, scale_, reducer_);
  } catch (...) {
    spoiled_ = progress_of(*weight_group_) != before;
    throw;
  }

  ++count_;
  full_ = fills;
  const bool weightless = options.weight.is_scalar() && options.weight.real() == 0;
  losses_ = std::max(losses_, loss.requires_grad() ? Losses::Differentiable
                              : weightless         ? Losses::Weightless
                                                   : Losses::Constant);
}

void AccumulationWindow::check_full(const char* op) const {
  if (full_) return;
  if (count_ == 0)
    fail(op, ": there has been no backward through the accelerator since its last step or zero_grad()");
  fail(op, ": the accumulation window has only ", count_, " of its ", length_,
       " backward calls; wait for sync_gradients(), or end it early with backward(loss, {.sync = true})");
}

void AccumulationWindow::check_empty(const std::string& op) const {
  if (is_empty()) return;
  fail(op, ": this is in mid-window, after ", count_, " of ", length_,
       " backward calls; call it after the accelerator's step() or zero_grad()");
}

void AccumulationWindow::check_differentiated() const {
  std::string most(1, static_cast<char>(losses_));
  if (reducer_ != nullptr) most = std::ranges::max(reducer_->agree("the accelerator's step", most));
  if (most.front() != static_cast<char>(Losses::Constant)) return;
  fail(
      "step: no loss of this window required a gradient; they were computed under NoGrad, or only from "
      "tensors that are frozen or detached");
}

void AccumulationWindow::end() {
  for (const Member& member : members_) leaf_of(member.tensor)->clear_grad();
  if (stand_in_.defined()) leaf_of(stand_in_)->clear_grad();
  weight_group_->open = false;
  count_ = 0;
  full_ = spoiled_ = false;
  losses_ = Losses::Weightless;
}

}  // namespace lockstep::detail
