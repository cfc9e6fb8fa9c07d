#pragma once

#include <lockstep/core/capture/captured_step.h>
#include <lockstep/optim/step/optimizer_impl.h>

namespace lockstep::detail {

/// One optimizer's steps in a captured function.
class StepHook final : public ReplayHook {
 public:
  /// Null outside a capture.
  static StepHook* of(OptimizerImpl& optimizer);

  StepHook(OptimizerImpl& optimizer, kernels::Capture& capture);

  /// Before a step reads or changes anything.
  void begin_step();
  /// In place of the copy of its status to the host.
  void end_step(std::span<OptimizerImpl* const> transaction);
  /// The graph's own table, which follows `set_lr`.
  const kernels::Hyperparameters* groups() const { return table_; }

  void finish() override;
  void undo() override;
  std::string change() const override;
  void before_replay() override;
  void after_launch() override;
  void poll() override;

 private:
  /// The tensors that a step may make or move.
  std::vector<Tensor*> state() const;

  OptimizerImpl& optimizer_;
  Device device_;
  std::vector<kernels::Hyperparameters> sent_;
  kernels::Hyperparameters* table_;
  std::vector<Tensor> state_before_;  ///< until the first launch
  bool made_state_ = false;
  std::vector<OptimizerImpl*> transaction_;  ///< of its last step
  std::vector<Tensor> earlier_statuses_;     ///< of all steps but the last
};

}  // namespace lockstep::detail
