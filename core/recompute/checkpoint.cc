// Activation checkpointing trades time for memory. The function runs as usual and records its nodes, and then
// the tensors that those saved are dropped. When a backward first needs one, the function runs again and all
// are put back. The graph's shape never changes, so the gradients are those of an ordinary run.

#include <lockstep/core/checkpoint.h>
#include <lockstep/core/recompute/run_observer.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/kernels/runtime/trace.h>

namespace lockstep::detail {

/// The ops of one checkpointed run. They are ordinary nodes, whose saved tensors keep their place in the
/// graph but have no storage. Those nodes own this object, so the run's inputs are freed with the last of
/// them.
class CheckpointedRun final : public Recomputable {
 public:
  /// Takes over the run that `observer` has watched, and drops what it saved.
  static std::shared_ptr<CheckpointedRun> make(RunObserver& observer, std::function<void()> function);

  void check() const override;
  void restore() override;

 private:
  /// Empty for a checkpoint within another: its function holds tensors that the outer one made, so it is
  /// dropped with those, and comes back when the outer one is restored.
  std::optional<ObservedRun> run_;
  std::shared_ptr<CheckpointedRun> outer_;  ///< while `run_` is empty
  std::vector<std::weak_ptr<OpNode>> nodes_;
  std::vector<std::weak_ptr<CheckpointedRun>> inner_;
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

std::shared_ptr<CheckpointedRun> CheckpointedRun::make(RunObserver& observer,
                                                       std::function<void()> function) {
  auto checkpoint = std::make_shared<CheckpointedRun>();
  checkpoint->run_.emplace(observer.finish()).function = std::move(function);
  checkpoint->nodes_.assign(observer.nodes.begin(), observer.nodes.end());
  checkpoint->inner_.assign(observer.checkpoints.begin(), observer.checkpoints.end());
  for (const std::shared_ptr<OpNode>& node : observer.nodes) {
    if (node->drop_saved()) node->checkpoint = checkpoint;
  }
  for (const std::shared_ptr<CheckpointedRun>& inner : observer.checkpoints) {
    inner->run_.reset();
    inner->outer_ = checkpoint;
  }
  return checkpoint;
}

void CheckpointedRun::check() const { run_ ? run_->check_reads() : outer_->check(); }

void CheckpointedRun::restore() {
  // A copy, since restoring the outer run fills `run_` and resets `outer_`.
  if (const std::shared_ptr<CheckpointedRun> outer = outer_) outer->restore();
  const ObservedRun& run = run_.value();
  run.check_reads();

  const kernels::Span span(kernels::SpanKind::Recomputation, "checkpoint");
  const ModeGuard modes(run.modes);
  RunObserver observer(run);
  run.function();
  observer.finish();
  if (observer.nodes.size() != nodes_.size() || observer.checkpoints.size() != inner_.size())
    fail("checkpoint: the recomputation differs from the forward in the checkpoints within it");

  for (size_t i = 0; i < nodes_.size(); ++i) {
    const std::shared_ptr<OpNode> node = nodes_[i].lock();
    if (node && node->due) refill(*node, *observer.nodes[i]);
  }
  for (size_t i = 0; i < inner_.size(); ++i) {
    const std::shared_ptr<CheckpointedRun> inner = inner_[i].lock();
    if (!inner || inner->run_) continue;
    inner->run_ = std::move(observer.checkpoints[i]->run_);
    inner->outer_.reset();
  }
}

void run_checkpointed(const std::vector<Tensor>& inputs, const std::function<void()>& now,
                      std::function<void()> again) {
  if (!thread_modes.grad) return now();
  RunObserver* const outer = current_run_observer();
  RunObserver observer;
  for (const Tensor& input : inputs) observer.note_read(input, false);
  now();
  std::shared_ptr<CheckpointedRun> checkpoint = CheckpointedRun::make(observer, std::move(again));
  if (outer != nullptr) outer->checkpoints.push_back(std::move(checkpoint));
}

}  // namespace lockstep::detail

bool lockstep::is_recomputing() {
  return detail::current_observer != nullptr && detail::current_run_observer()->repeats();
}
