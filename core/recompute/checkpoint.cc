#include <lockstep/core/checkpoint.h>
#include <lockstep/core/recompute/call_observer.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/kernels/runtime/trace.h>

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

namespace {

/// The values come from `again`, and the links into the graph stay, so that a higher derivative follows them.
void refill(OpNode& node, const OpNode& again) {
  for (size_t i = 0; i < node.saved.size(); ++i) {
    Saved& saved = node.saved[i];
    if (!saved.dropped()) continue;
    const Saved& source = again.saved.at(i);
    again.check(source);
    const Tensor value = source.value.tensor().detach();
    value.impl().node = saved.value.tensor().impl().node;
    saved.value = value;
    saved.version = source.version;
  }
}

}  // namespace

std::shared_ptr<CheckpointedCall> CheckpointedCall::make(CallObserver& observer,
                                                         std::function<void()> function) {
  auto checkpoint = std::make_shared<CheckpointedCall>();
  checkpoint->call_.emplace(observer.finish()).function = std::move(function);
  checkpoint->nodes_.assign(observer.nodes.begin(), observer.nodes.end());
  checkpoint->inner_.assign(observer.checkpoints.begin(), observer.checkpoints.end());
  for (const std::shared_ptr<OpNode>& node : observer.nodes) {
    if (node->drop_saved()) node->checkpoint = checkpoint;
  }
  for (const std::shared_ptr<CheckpointedCall>& inner : observer.checkpoints) {
    inner->call_.reset();
    inner->outer_ = checkpoint;
  }
  return checkpoint;
}

void CheckpointedCall::check() const { call_ ? call_->check_reads() : outer_->check(); }

void CheckpointedCall::restore() {
  // A copy, since restoring the outer call fills `call_` and resets `outer_`.
  if (const std::shared_ptr<CheckpointedCall> outer = outer_) outer->restore();
  const ObservedCall& call = call_.value();
  call.check_reads();

  const kernels::Span span(kernels::SpanKind::Recomputation, "checkpoint");
  const ModeGuard modes(call.modes);
  CallObserver observer(call);
  call.function();
  observer.finish();
  if (observer.nodes.size() != nodes_.size() || observer.checkpoints.size() != inner_.size())
    fail("checkpoint: the recomputation differs from the forward in the checkpoints within it");

  for (size_t i = 0; i < nodes_.size(); ++i) {
    const std::shared_ptr<OpNode> node = nodes_[i].lock();
    if (node && node->due) refill(*node, *observer.nodes[i]);
  }
  for (size_t i = 0; i < inner_.size(); ++i) {
    const std::shared_ptr<CheckpointedCall> inner = inner_[i].lock();
    if (!inner || inner->call_) continue;
    inner->call_ = std::move(observer.checkpoints[i]->call_);
    inner->outer_.reset();
  }
}

void run_checkpointed(const std::vector<Tensor>& inputs, const std::function<void()>& now,
                      std::function<void()> again) {
  if (!thread_modes.grad) return now();
  CallObserver* const outer = current_call_observer();
  CallObserver observer;
  for (const Tensor& input : inputs) observer.note_read(input, false);
  now();
  std::shared_ptr<CheckpointedCall> checkpoint = CheckpointedCall::make(observer, std::move(again));
  if (outer != nullptr) outer->checkpoints.push_back(std::move(checkpoint));
}

}  // namespace lockstep::detail

bool lockstep::is_recomputing() {
  return detail::current_observer != nullptr && detail::current_call_observer()->repeats();
}
