#include <algorithm>

#include <lockstep/core/autograd/engine.h>
#include <lockstep/core/creation.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/accelerator/accumulation_window.h>

namespace lockstep::detail {
namespace {

/// Changes whenever a backward counts its weight, which it does just before it writes the first gradient.
std::pair<const WeightTotal*, uint64_t> progress_of(const TotalGroup& group) {
  return {group.total.get(), group.total ? version(group.total->sum) : 0};
}

}  // namespace

AccumulationWindow::AccumulationWindow(int64_t length, std::shared_ptr<LossScale> scale, Reducer* reducer)
    : length_(length), scale_(std::move(scale)), reducer_(reducer) {}

AccumulationWindow::~AccumulationWindow() {
  if (!is_empty()) end();
  for (const Member& member : members_) {
    Gradient& gradient = leaf_of(member.tensor)->gradient;
    if (gradient.group() == total_group_) gradient.join(member.own_total_group);
  }
}

void AccumulationWindow::add(const std::vector<Tensor>& parameters) {
  for (const Tensor& parameter : parameters) {
    if (leaves_.insert(leaf_of(parameter)).second) members_.push_back({parameter, nullptr});
  }
}

/// At the start of each window, because an optimizer made since then has put them in a group of its own.
void AccumulationWindow::join_total_group() {
  for (Member& member : members_) {
    Gradient& gradient = leaf_of(member.tensor)->gradient;
    if (gradient.group() != total_group_) member.own_total_group = gradient.group();
    gradient.join(total_group_);
  }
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
  if (count_ > 0 && !total_group_->open) {
    fail(
        "backward: a gradient was cleared in mid-window, so the earlier micro-batches would be lost; leave "
        "out the model's or optimizer's zero_grad(), since the accelerator's step() clears all gradients");
  }
}

void AccumulationWindow::backward(const Tensor& loss, BackwardOptions options, bool is_last) {
  check_room();
  if (!loss.defined()) fail("backward: the loss is an undefined tensor");
  if (count_ == 0) join_total_group();
  if (!options.weight.defined()) options.weight = 1;
  const bool fills = options.sync || is_last || count_ + 1 == length_;
  // On one rank, a sync backward would join whichever other group the thread trains in.
  options.sync = fills && reducer_ != nullptr;

  // A micro-batch whose loss reaches no parameter still has items that count in the mean, and its rank still
  // has to take part in the reduction. So even a constant gets a backward, from a leaf that nobody else has.
  const Device device = members_.empty() ? loss.device() : members_.front().tensor.device();
  if (!loss.requires_grad()) options.gradient = {};
  const Tensor root = loss.requires_grad() ? loss : zeros({}, {.device = device}).requires_grad_();

  const auto before = progress_of(*total_group_);
  try {
    run_backward(root, options, scale_, reducer_, {total_group_.get(), device});
  } catch (...) {
    spoiled_ = progress_of(*total_group_) != before;
    throw;
  }

  total_ = total_group_->total;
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

void AccumulationWindow::check_differentiated(char most) {
  if (most != static_cast<char>(Losses::Constant)) return;
  fail(
      "step: no loss of this window required a gradient; they were computed under NoGrad, or only from "
      "tensors that are frozen or detached");
}

void AccumulationWindow::discard() {
  for (const Member& member : members_) leaf_of(member.tensor)->zero_grad();
}

void AccumulationWindow::end() {
  for (const Member& member : members_) leaf_of(member.tensor)->clear_grad();
  total_ = {};
  total_group_->open = false;
  count_ = 0;
  full_ = spoiled_ = false;
  losses_ = Losses::Weightless;
}

}  // namespace lockstep::detail
