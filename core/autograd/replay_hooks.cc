// A replayed graph repeats the kernels of its capture and runs none of the host's code. That is right only
// while the host would have made the same choices, such as which parameters are frozen. Each hook here
// remembers such state, says when it has changed, and updates it as the skipped code would have.

#include <lockstep/core/autograd/replay_hooks.h>
#include <lockstep/core/capture/captured_step.h>

namespace lockstep::detail {
namespace {

/// The graph holds the kernels for the parameters that were trainable, and overwrites gradients that were
/// empty. So a replay needs the same trainable ones, and all gradients empty before and after.
class LeafHook final : public ReplayHook {
 public:
  explicit LeafHook(Leaf& leaf)
      : leaf_(leaf),
        required_grad_(leaf.requires_grad),
        was_frozen_(leaf.frozen),
        had_grad_(leaf.has_grad()) {}

  void note(LeafUse use) {
    is_new_ = is_new_ || use == LeafUse::Created;
    uses_grad_ = !is_new_ && (uses_grad_ || use == LeafUse::Gradient);
  }
  bool is_new() const { return is_new_; }

  void undo() override {
    if (uses_grad_) leaf_.clear_grad();
  }

  std::string left_open() const override {
    if (!uses_grad_ || !leaf_.has_grad()) return {};
    return leaf_.describe("a tensor") + " still holds a gradient; end the function with zero_grad()";
  }

  std::string change() const override {
    if (is_new_) return {};
    if (leaf_.requires_grad != required_grad_ || leaf_.frozen != was_frozen_)
      return leaf_.describe("a tensor") + " was frozen or unfrozen";
    if (uses_grad_ && (had_grad_ || leaf_.has_grad()))
      return leaf_.describe("a tensor") + " held a gradient before the call";
    if (uses_grad_ && leaf_.reducer != nullptr) return leaf_.describe("a tensor") + " is on several ranks";
    return {};
  }

 private:
  Leaf& leaf_;
  bool required_grad_;
  bool was_frozen_;
  bool had_grad_;
  bool is_new_ = false;
  bool uses_grad_ = false;
};

/// If the copy was current during the capture, the graph holds no cast. So when the user has written the
/// parameter since, the copy has to be cast before the replay.
class HalfCopyHook final : public ReplayHook {
 public:
  explicit HalfCopyHook(const Tensor& parameter)
      : leaf_(*leaf_of(parameter)),
        storage_(parameter.impl().storage),
        layout_(parameter.detach().impl()),
        copy_(storage_of_copy()),
        starts_current_(is_current()) {
    layout_.storage.reset();
  }

  void finish() override { ends_current_ = is_current(); }
  void undo() override { leaf_.half_copy.drop(); }

  std::string change() const override {
    const bool same =
        leaf_.half_copy.values().defined() ? copy_.lock() == storage_of_copy() : !starts_current_;
    return same ? "" : "the 16-bit copy of " + leaf_.describe("a tensor") + " was made anew";
  }

  void before_replay() override {
    if (!starts_current_ || is_current()) return;
    const Tensor parameter(std::make_shared<TensorImpl>(layout_));
    parameter.impl().storage = storage_.lock();
    leaf_.half_copy.get(parameter, leaf_.half_copy.values().dtype());
  }

  void after_replay() override {
    if (ends_current_) leaf_.half_copy.mark_current(storage_.lock()->version);
  }

 private:
  std::shared_ptr<Storage> storage_of_copy() const {
    const Tensor& copy = leaf_.half_copy.values();
    return copy.defined() ? copy.impl().storage : nullptr;
  }

  bool is_current() const {
    const std::shared_ptr<Storage> storage = storage_.lock();
    return storage && leaf_.half_copy.is_current(storage->version);
  }

  Leaf& leaf_;
  std::weak_ptr<Storage> storage_;
  TensorImpl layout_;  ///< the parameter without its storage, which must be free to go
  std::weak_ptr<Storage> copy_;
  bool starts_current_;
  bool ends_current_ = false;
};

class LossScaleHook final : public ReplayHook {
 public:
  explicit LossScaleHook(LossScale& scale)
      : scale_(scale), new_backward_(scale.new_backward), before_(scale.own), steps_before_(scale.steps) {}

  void undo() override {
    scale_.own = before_;
    scale_.new_backward = new_backward_;
  }

  void finish() override { has_step_ = scale_.steps != steps_before_; }

  void after_replay() override {
    if (has_step_) ++scale_.steps;
  }

  void after_launch() override {
    before_ = {};
    scale_.agreed.reset();
  }

  std::string change() const override {
    return scale_.new_backward == new_backward_ ? "" : "a scaled backward has had no step";
  }

 private:
  LossScale& scale_;
  bool new_backward_;
  LossScale::Values before_;
  int64_t steps_before_;
  bool has_step_ = false;
};

}  // namespace

void hook_leaf(CapturedStep& step, Leaf& leaf, LeafUse use) {
  step.hook<LeafHook>(leaf.hook_owner, leaf).note(use);
}

void hook_copy(CapturedStep& step, const Tensor& parameter) {
  Leaf& leaf = *leaf_of(parameter);
  if (step.hook<LeafHook>(leaf.hook_owner, leaf).is_new()) return;
  note_use(parameter.impl());
  step.hook<HalfCopyHook>(leaf.hook_owner, parameter);
}

void hook_scale(CapturedStep& step, LossScale& scale) { step.hook<LossScaleHook>(scale.hook_owner, scale); }

}  // namespace lockstep::detail
