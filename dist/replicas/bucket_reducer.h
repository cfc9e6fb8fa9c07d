#pragma once

// Data parallelism: keeps the ranks' gradients, and so their models, equal.
//
// Ranks may take different paths through a model, so no rank can tell by itself which gradients need
// reducing; and if they started different collectives, they would hang. So before each sync backward, clip
// and step, every rank reports a few flags per tensor (report.h), and all decide from the same merged reports
// which buckets to sum.
//
// For example, rank 0's backward reaches parameters a and b, and rank 1's only a. Both then sum the buckets
// of a and b, rank 1 with zeros for b, and both skip a bucket that holds only c. If rank 1 had frozen b, both
// would throw `MismatchError` instead, before anything was written.

#include <array>
#include <list>
#include <unordered_map>

#include <lockstep/dist/replicas/equalize.h>
#include <lockstep/dist/replicas/loss_scales.h>
#include <lockstep/dist/replicas/replica.h>
#include <lockstep/dist/replicas/report.h>
#include <lockstep/optim/step/slots.h>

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
  Answers agree(const std::string& action, const std::string& payload, const Merge& merge) override;

 private:
  /// A parameter or a buffer.
  struct Member {
    Tensor tensor;
    Leaf* leaf = nullptr;           ///< null for a buffer
    uint64_t expected_version = 0;  ///< unless something other than an optimizer has written it
    int64_t* awaited_by = nullptr;  ///< the count of the queued bucket that waits for its gradient
  };
  struct Queued {
    Bucket* bucket = nullptr;
    int64_t awaited = 0;  ///< gradients that the backward has yet to finish
  };

  void number_members();
  Member* member_of(const Leaf* leaf);

  /// As things stand, or as they will once the weight of a `coming` backward is counted.
  Report own_report(const BackwardWeight* coming = nullptr);
  void mark(Report& report, const Leaf* leaf, Report::Flags flags) const;
  /// Collective: the ranks' reports, checked against each other and merged into one.
  Report compare(const char* op, const std::string& action, Report own);

  void begin_sync(const BackwardPlan& plan, const std::shared_ptr<LossScale>& scale);
  /// Queues the buckets that hold a gradient which is wanted and not yet reduced.
  void enqueue(const Report& all);
  void complete_partial_sums(const Bucket& bucket, const Report& all);
  void start_ready();
  void finish_queue();
  void share_norms(bool on_gpu);

  void check_written(const Report& all);

  dist::ProcessGroup group_;
  std::list<Replica> replicas_;
  std::vector<Member> members_;
  std::unordered_map<const TensorImpl*, size_t> number_of_tensor_;
  std::unordered_map<const Leaf*, size_t> number_of_leaf_;

  std::vector<Queued> queue_;
  size_t started_ = 0;
  bool syncing_ = false;      ///< a sync backward is under way
  SharedScales sync_scales_;  ///< of that backward
  Report::Scales sync_scales_report_;
  std::array<Slots, 2> norm_slots_;  ///< on the CPU, and on the group's one GPU
  DriftCheck drift_;
  int64_t steps_ = 0;
};

}  // namespace lockstep::detail
