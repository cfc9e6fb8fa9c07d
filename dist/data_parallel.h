#pragma once

#include <lockstep/dist/process_group.h>
#include <lockstep/nn/module.h>

namespace lockstep::detail {
class BucketReducer;
struct Replica;
}  // namespace lockstep::detail

namespace lockstep::dist {

struct DataParallelOptions {
  /// In MiB. A larger parameter has a bucket to itself.
  double bucket_cap_mb = 25;
  /// Sends f32 gradients as bf16: half the traffic, and sums that keep 8 significant bits.
  bool bf16_compression = false;
  /// Each rank keeps the optimizer state of only its share of the parameters, and updates only that share.
  /// The results are the same. `Tensor::grad()` then refuses a gradient that is reduced into shares, and an
  /// optimizer's `state_dict` is collective.
  bool shard_optimizer = false;
};

/// Keeps a model equal on all ranks for as long as this object lives. The model is used as before, and its
/// forward never communicates. Backward with `{.sync = true}`, `clip_grad_norm_` and an optimizer's `step`
/// become collective, and work with the mean gradient of all ranks.
class [[nodiscard]] DataParallel {
 public:
  /// Collective: gives every rank the parameters and buffers of rank 0.
  [[nodiscard]] DataParallel(const nn::Module& model, const ProcessGroup& group,
                             const DataParallelOptions& options = {});
  DataParallel(DataParallel&&) noexcept = default;
  DataParallel& operator=(DataParallel&&) = delete;
  ~DataParallel();

 private:
  std::shared_ptr<detail::BucketReducer> replicas_;  ///< null on one rank
  const detail::Replica* replica_ = nullptr;
};

/// Declares that these parameters are meant to differ between ranks: they are never broadcast or reduced, and
/// may share a step with those that are. Call it before the `DataParallel` of their model is made.
void mark_local(const std::vector<Tensor>& params);

}  // namespace lockstep::dist

namespace lockstep::detail {

/// The group's reducer, which lives as long as anyone holds it. Null on one rank.
std::shared_ptr<class Reducer> reducer_for(const dist::ProcessGroup& group);

}  // namespace lockstep::detail
