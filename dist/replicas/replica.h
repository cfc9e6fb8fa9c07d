#pragma once

#include <lockstep/dist/data_parallel.h>
#include <lockstep/dist/replicas/bucket.h>

namespace lockstep::detail {

/// One `DataParallel`: a model's tensors, and the buckets of the parameters that no earlier one covers.
struct Replica {
  /// Collective: checks that all ranks have the same model, and gives them rank 0's values.
  Replica(Group& group, const nn::Module& model, const dist::DataParallelOptions& settings);

  /// Makes the buckets follow the trainable set, the devices and the dtypes.
  void refresh_buckets();
  /// Leaves the gradients where they are, and frees the memory that none uses.
  void drop_buckets();

  dist::DataParallelOptions options;
  std::vector<Tensor> parameters;  ///< without the local ones
  std::vector<Tensor> buffers;
  int number = 0;  ///< among the group's replicas

  /// The parameters in its charge, in order, each with its number among all the group's tensors.
  std::vector<Bucket::Slice> covered;
  std::vector<Bucket> buckets;  ///< the last parameters first, as a backward finishes them
};

}  // namespace lockstep::detail
