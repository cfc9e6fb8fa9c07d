#pragma once

#include <atomic>

#include <lockstep/data/loader.h>
#include <lockstep/data/loading/order.h>
#include <lockstep/kernels/runtime/upload.h>

namespace lockstep::detail {

/// A batch whose tensors may still be on their way to a GPU.
class StagedBatch {
 public:
  StagedBatch() = default;
  /// Starts the copies. Without a `device` the tensors stay where they are.
  StagedBatch(data::Batch batch, std::optional<Device> device);

  /// The batch, ready for this thread's later work.
  data::Batch deliver() &&;

 private:
  data::Batch batch_;
  std::vector<std::pair<Tensor, kernels::cuda::Upload>> uploads_;
};

/// All that a batch depends on besides its position.
struct BatchMaker {
  std::shared_ptr<const data::Dataset> dataset;
  decltype(data::DataLoaderOptions::collate_fn) collate_fn;
  DataOrder order;
  std::optional<Device> device = {};

  /// Thread-safe. Once `abandoned` is set it stops between two samples, and its result means nothing.
  StagedBatch make(DataPosition at, const std::atomic<bool>& abandoned = false) const;
};

}  // namespace lockstep::detail
