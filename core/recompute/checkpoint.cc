#include <lockstep/core/checkpoint.h>
#include <lockstep/core/recompute/checkpointed_call.h>

namespace lockstep {

void detail::run_checkpointed(const std::vector<Tensor>& inputs, const std::function<void()>& now,
                              std::function<void()> again) {
  if (!thread_modes.grad) return now();
  Tape* const outer = current_tape;
  Tape tape;
  for (const Tensor& input : inputs) tape.note_read(input);
  now();
  std::shared_ptr<Segment> segment = Segment::make(tape, std::move(again));
  if (outer != nullptr) outer->segments.push_back(std::move(segment));
}

bool is_recomputing() { return detail::current_tape != nullptr && detail::current_tape->repeats(); }

}  // namespace lockstep
