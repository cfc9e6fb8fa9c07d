#pragma once

// Only the device knows whether a step was applied or skipped, and asking would make the host wait. So the
// counts, and the rates that follow from them, live on the device. The host reads each step's status several
// steps later, only to raise errors.

#include <deque>

#include <lockstep/core/io/placeholders.h>
#include <lockstep/optim/step/piece_gather.h>
#include <lockstep/optim/step/slots.h>
#include <lockstep/optim/step/state_shards.h>

namespace lockstep::detail {

/// The options that every optimizer has.
struct StepOptions {
  double max_grad_norm;
  optim::Schedule schedule;
  int64_t max_consecutive_skips;
};

/// What is behind every `Optimizer`: its parameters, its counts, and a `Rule` with that rule's state. The
/// step and its stages are in step.cc, and the rest in optimizer_impl.cc.
class OptimizerImpl {
 public:
  OptimizerImpl(std::unique_ptr<Rule> rule, const std::vector<optim::ParamGroup>& groups,
                const StepOptions& options);
  ~OptimizerImpl();

  /// Without a `reducer`, it takes that of the parameters.
  static optim::StepResult step(std::span<OptimizerImpl* const> optimizers, Reducer* reducer = nullptr);
  void zero_grad();

  /// Each once, in the order that numbers the keys of the state.
  std::vector<Tensor> parameters() const;
  std::span<Leaf* const> leaves() const { return leaves_; }

  kernels::Hyperparameters& group(const char* op, size_t index);
  const kernels::Hyperparameters& settings_of(const OptimizedParameter& parameter) const {
    return groups_[parameter.group];
  }
  size_t group_count() const { return groups_.size(); }
  std::vector<double> rates() const;
  int64_t group_of(size_t parameter) const { return parameters_[parameter].group; }
  const optim::Schedule& schedule() const { return options_.schedule; }
  Rule& rule() const { return *rule_; }
  /// Waits for the device, and raises what earlier steps left pending.
  kernels::StepStatus read_status(const char* op = "state_dict");

  /// Collective: the whole of one sharded state tensor. `action` completes "rank 1 called ...".
  using Gather = std::function<Tensor(const std::string& action)>;
  /// `Optimizer::state_dict`, but sharing its memory. In place of a sharded tensor it has what `stand_in`
  /// returns.
  StateDict shared_state(const std::function<Tensor(const Shape&, DType, const Gather&)>& stand_in);
  /// Matches parameters by position. `match_by_name` (state_names.h) puts a state in their order. Of what is
  /// sharded, it reads only this rank's share.
  void load_state_dict(const StateDict& state, const Placeholders& placeholders = {});
  /// Returns what undoes later loads. It shares the moments' memory, since a load replaces those.
  std::function<void()> remember();

 private:
  friend class StepHook;
  struct Transaction;

  /// A step reads the status of the step this many before it, which a GPU has long finished.
  static constexpr size_t kStatusLag = 8;

  std::string describe(size_t parameter) const;
  void check_layout() const;

  // The stages of a step.
  std::string describe_settings() const;
  static bool reduce(std::span<OptimizerImpl* const> optimizers, Reducer& reducer);
  void check_gradients(std::optional<Device>& device) const;
  void prepare_state(Device device, std::vector<ParameterState*>& made);
  kernels::Participant prepare(Transaction& t, Reducer* sharing);
  void add_slot(OptimizedParameter& parameter, std::vector<LossScale*>& scales);
  static Tensor prepare_weight_gather(std::span<OptimizerImpl* const> optimizers, Device device,
                                      const ShardGroup& shards);
  static void begin_transaction(std::span<OptimizerImpl* const> optimizers, Transaction& t, Reducer* reducer,
                                Reducer* sharing);
  static void begin_sharded_transaction(std::span<OptimizerImpl* const> optimizers, Transaction& t,
                                        Reducer* reducer, Reducer* sharing, ShardGroup& shards);
  static void decide(std::span<OptimizerImpl* const> optimizers, const Transaction& t, ShardGroup* shards);
  void mark_written();
  void start_status_read(const Tensor& status);
  static void check_statuses(std::span<OptimizerImpl* const> optimizers, size_t leave_pending);

  std::unique_ptr<Rule> rule_;
  StepOptions options_;
  std::vector<kernels::Hyperparameters> groups_;
  std::vector<OptimizedParameter> parameters_;
  std::vector<Leaf*> leaves_;   ///< theirs
  bool distributed_ = false;    ///< whether its last step was on several ranks
  int64_t restored_at_ = 0;     ///< the step of the state that was loaded last
  int64_t steps_on_ranks_ = 0;  ///< the steps on several ranks since then
  Tensor steps_;                ///< i64, per parameter
  StateShards shards_;
  Tensor status_;                                                       ///< a `kernels::StepStatus`
  std::deque<std::unique_ptr<kernels::PendingRead>> pending_statuses_;  ///< copies of it, oldest first

  // Of the step at hand.
  std::vector<OptimizedParameter*> stepped_;  ///< those with a gradient, in the order of `slots_`
  Slots slots_;
  std::vector<PieceGather::Part> sharded_weights_;  ///< of those of `stepped_` that are sharded
  kernels::Buffer coefficients_;
  kernels::DeviceTable group_table_;
  // For the steps in which this optimizer is the first.
  kernels::DeviceTable participant_table_;
  kernels::DeviceTable scale_table_;
  PieceGather weight_gather_;
  HookOwner hook_owner_;
};

template <class Options>
auto make_optimizer(std::unique_ptr<Rule> rule, const std::vector<optim::ParamGroup>& groups,
                    const Options& o) {
  return std::make_unique<OptimizerImpl>(std::move(rule), groups,
                                         StepOptions{o.max_grad_norm, o.schedule, o.max_consecutive_skips});
}

}  // namespace lockstep::detail
