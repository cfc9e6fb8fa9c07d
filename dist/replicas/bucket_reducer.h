#pragma once

#include <list>
#include <unordered_map>

#include <lockstep/dist/replicas/equalize.h>
#include <lockstep/dist/replicas/replica.h>
#include <lockstep/dist/replicas/report.h>

namespace lockstep::detail {

/// The reducer of a process group: it serves all its `DataParallel` objects, so that their collectives have
/// one order.
class BucketReducer final : public Reducer {
 public:
  explicit BucketReducer(dist::ProcessGroup group) : group_(std::move(group)) {}

  /// Collective.
  const Replica* attach(const nn::Module& model, const dist::DataParallelOptions& options);
  void detach(const Replica* replica);

  void begin_backward(const BackwardPlan& plan, const std::shared_ptr<LossScale>& scale) override;
  void gradient_ready(const Leaf& leaf) override;
  void end_backward() override;
  void abandon_backward(const std::string& why) noexcept override;
  bool reduce(const Use& use) override;
  void share(const Tensor& values) override;
  std::vector<std::string> agree(const std::string& action, const std::string& payload) override;

 private:
  /// A parameter or a buffer.
  struct Member {
    Tensor tensor;
    Leaf* leaf = nullptr;  ///< null for a buffer
    uint64_t expected_version = 0;
    int64_t* awaited_by = nullptr;  ///< the count of the queued bucket that waits for its gradient
  };
  struct Queued {
    Bucket* bucket = nullptr;
    int64_t awaited = 0;  ///< gradients that the backward has yet to finish
  };

  void number_members();
  Member* member_of(const Leaf* leaf);

  Report own_report();
  void mark(Report& report, const Leaf* leaf, uint8_t flags) const;
  /// Collective: the ranks' reports, checked against each other and merged into one.
  Report compare(const char* op, const std::string& action, Report own);

  void enqueue(const Report& all);
  void start_ready();
  void finish_queue();

  void check_written(const Report& all);
  void adopt_loss_scale(std::span<Leaf* const> leaves) const;

  dist::ProcessGroup group_;
  std::list<Replica> replicas_;
  std::vector<Member> members_;
  std::unordered_map<const TensorImpl*, size_t> number_of_tensor_;
  std::unordered_map<const Leaf*, size_t> number_of_leaf_;

  std::vector<Queued> queue_;
  size_t started_ = 0;
  bool syncing_ = false;  ///< a sync backward is under way
  std::vector<std::shared_ptr<WeightTotal>>
      open_tallies_;  ///< that it counts in, and no gradient may hold yet
  std::weak_ptr<LossScale> last_scale_;
  DriftCheck drift_;
  int64_t steps_ = 0;
};

}  // namespace lockstep::detail
