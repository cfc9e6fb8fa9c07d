#include <lockstep/core/checkpoint.h>
#include <lockstep/core/recompute/checkpointed_call.h>

namespace lockstep {

void detail::run_checkpointed(const std::vector<Tensor>& inputs, const std::function<void()>& now,
                              std::function<void()> again) {
  if (!thread_modes.grad) return now();
  CallObserver* const outer = current_call_observer();
  CallObserver observer;
  for (const Tensor& input : inputs) observer.note_read(input, false);
  now();
  std::shared_ptr<CheckpointedCall> checkpoint = CheckpointedCall::make(observer, std::move(again));
  if (outer != nullptr) outer->checkpoints.push_back(std::move(checkpoint));
}

bool is_recomputing() {
  return detail::current_observer != nullptr && detail::current_call_observer()->repeats();
}

}  // namespace lockstep
