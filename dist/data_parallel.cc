#include <cmath>

#include <lockstep/core/tensor/checks.h>
#include <lockstep/dist/data_parallel.h>
#include <lockstep/dist/replicas/bucket_reducer.h>
#include <lockstep/dist/transport/group.h>

namespace lockstep {

std::shared_ptr<detail::Reducer> detail::reducer_for(const dist::ProcessGroup& group) {
  if (group.world_size() == 1) return nullptr;
  std::shared_ptr<Reducer> reducer = group.impl().reducer.lock();
  if (!reducer) group.impl().reducer = reducer = std::make_shared<BucketReducer>(group);
  return reducer;
}

dist::DataParallel::DataParallel(const nn::Module& model, const ProcessGroup& group,
                                 const DataParallelOptions& options)
    : replicas_(std::static_pointer_cast<detail::BucketReducer>(detail::reducer_for(group))) {
  if (!(std::isfinite(options.bucket_cap_mb) && options.bucket_cap_mb > 0))
    detail::fail("DataParallel: bucket_cap_mb must be finite and positive, got ", options.bucket_cap_mb);
  if (!replicas_) return;
  replica_ = replicas_->attach(model, options);
  detail::latest_reducer = replicas_;
}

dist::DataParallel::~DataParallel() {
  if (replicas_) replicas_->detach(replica_);
}

void dist::mark_local(const std::vector<Tensor>& params) {
  for (const Tensor& parameter : params) {
    const detail::Leaf* leaf = detail::leaf_of(parameter);
    if (leaf == nullptr)
      detail::fail("mark_local: the tensor of shape ", parameter.shape(), " is not a parameter");
    if (leaf->reducer != nullptr) {
      detail::fail("mark_local: ", leaf->describe("a parameter"),
                   " is already kept equal across ranks; mark it before DataParallel or prepare");
    }
  }
  for (const Tensor& parameter : params) detail::leaf_of(parameter)->local = true;
}

}  // namespace lockstep
