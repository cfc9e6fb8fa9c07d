#include <lockstep/core/recompute/checkpointed_call.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/kernels/runtime/trace.h>

namespace lockstep::detail {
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

std::shared_ptr<Segment> Segment::make(Tape& tape, std::function<void()> function) {
  auto segment = std::make_shared<Segment>();
  segment->recipe_.emplace(tape.finish()).function = std::move(function);
  segment->nodes_.assign(tape.nodes.begin(), tape.nodes.end());
  segment->inner_.assign(tape.segments.begin(), tape.segments.end());
  for (const std::shared_ptr<OpNode>& node : tape.nodes) {
    if (node->drop_saved()) node->segment = segment;
  }
  for (const std::shared_ptr<Segment>& inner : tape.segments) {
    inner->recipe_.reset();
    inner->outer_ = segment;
  }
  return segment;
}

void Segment::check() const { recipe_ ? recipe_->check_reads() : outer_->check(); }

void Segment::restore() {
  // The outer segment lets go of `outer_` as it hands over the recipe.
  if (const std::shared_ptr<Segment> outer = outer_) outer->restore();
  const Recipe& recipe = recipe_.value();
  recipe.check_reads();

  const kernels::Span span(kernels::SpanKind::Recomputation, "checkpoint");
  const ModeGuard modes(recipe.modes);
  Tape tape(recipe);
  recipe.function();
  tape.finish();
  if (tape.nodes.size() != nodes_.size() || tape.segments.size() != inner_.size())
    fail("checkpoint: the recomputation differs from the forward in the checkpoints within it");

  for (size_t i = 0; i < nodes_.size(); ++i) {
    const std::shared_ptr<OpNode> node = nodes_[i].lock();
    if (node && node->due) refill(*node, *tape.nodes[i]);
  }
  for (size_t i = 0; i < inner_.size(); ++i) {
    const std::shared_ptr<Segment> inner = inner_[i].lock();
    if (!inner || inner->recipe_) continue;
    inner->recipe_ = std::move(tape.segments[i]->recipe_);
    inner->outer_.reset();
  }
}

}  // namespace lockstep::detail
