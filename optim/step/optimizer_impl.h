#pragma once

#include <deque>

#include <lockstep/optim/optimizer.h>
#include <lockstep/optim/rules/factored_slots.h>
#include <lockstep/optim/step/slots.h>

namespace lockstep::detail {

struct OptimizerSettings {
  const char* name;
  kernels::Hyperparameters defaults;
  double max_grad_norm;
  optim::Schedule schedule;
  int64_t max_consecutive_skips;
};

/// Refuses a setting that is out of range, where it is given.
void validate(const OptimizerSettings& settings);
void validate(const char* op, const kernels::Hyperparameters& group);
/// The defaults, overridden by what `group` sets.
kernels::Hyperparameters resolve(const OptimizerSettings& settings, const optim::ParamGroup& group);

/// What all optimizers share. They differ only in their `kernels::Rule`.
class OptimizerImpl {
 public:
  OptimizerImpl(const OptimizerSettings& settings, const std::vector<optim::ParamGroup>& groups);

  /// Without a `reducer`, it takes that of the parameters.
  static optim::StepResult step(std::span<OptimizerImpl* const> optimizers, Reducer* reducer = nullptr);
  void zero_grad();

  /// Each once, in the order that numbers the keys of the state.
  std::vector<Tensor> parameters() const;
  std::span<Leaf* const> leaves() const { return leaves_; }

  kernels::Hyperparameters& group(const char* op, size_t index);
  size_t group_count() const { return groups_.size(); }
  int64_t group_of(size_t parameter) const { return parameters_[parameter].group; }
  const optim::Schedule& schedule() const { return settings_.schedule; }
  /// Whether the learning rate follows from the step count, and so cannot be set.
  bool has_relative_step() const {
    return settings_.defaults.adafactor.rate != kernels::AdafactorSettings::Rate::Given;
  }
  /// Waits for the device, and raises what earlier steps left pending.
  kernels::StepStatus read_status(const char* op = "state_dict");

  /// `Optimizer::state_dict`, but sharing its memory.
  StateDict shared_state();
  void load_state_dict(const StateDict& state);

 private:
  friend class StepHook;

  /// A step reads the status of the step this many before it, which a GPU has long finished.
  static constexpr size_t kReportLag = 8;

  /// Where Adafactor factors the second moment, `kSecond` is that of the columns.
  enum Moment { kFirst, kSecond, kRows, kMoments };

  struct Parameter {
    Tensor tensor;
    Leaf* leaf = nullptr;
    int16_t group = 0;
    std::array<Tensor, kMoments> moments = {};  ///< made when it first has a gradient
    bool copy_was_current = false;

    bool takes_part() const { return leaf->has_grad && leaf->shape.numel() > 0; }
  };

  std::string describe(size_t parameter) const;
  bool is_adafactor() const { return settings_.defaults.rule == kernels::Rule::Adafactor; }
  bool has_moment(const Parameter& parameter, int moment) const;
  Shape moment_shape(const Parameter& parameter, int moment) const;
  std::string moment_key(size_t parameter, int moment) const;
  void check_layout() const;

  // The stages of a step.
  std::string describe_settings() const;
  static bool reduce(std::span<OptimizerImpl* const> optimizers, Reducer& reducer);
  void check_gradients(std::optional<Device>& device) const;
  void prepare_moments(Device device);
  kernels::Participant prepare(Device device, std::vector<LossScale*>& scales, Reducer* sharing);
  void add_slot(size_t index, std::vector<LossScale*>& scales);
  void apply(Device device, const kernels::Participant& participant) const;
  void mark_written();
  void start_report(const Tensor& status);
  static void check_reports(std::span<OptimizerImpl* const> optimizers, size_t leave_pending);

  OptimizerSettings settings_;
  std::vector<kernels::Hyperparameters> groups_;
  std::vector<Parameter> parameters_;
  std::vector<Leaf*> leaves_;                                  ///< theirs
  bool distributed_ = false;                                   ///< whether its last step was on several ranks
  int64_t restored_at_ = 0;                                    ///< the step of the state that was loaded last
  Tensor steps_;                                               ///< i64, per parameter
  Tensor status_;                                              ///< a `kernels::StepStatus`
  std::deque<std::unique_ptr<kernels::PendingRead>> reports_;  ///< copies of it, oldest first

  Slots slots_;
  FactoredSlots factored_slots_;
  kernels::ApplyAdafactor adafactor_call_;
  kernels::Buffer coefficients_;
  kernels::DeviceTable group_table_;
  // For the transactions that this optimizer leads.
  kernels::DeviceTable participant_table_;
  kernels::DeviceTable scale_table_;
  HookOwner hook_owner_;
};

}  // namespace lockstep::detail
