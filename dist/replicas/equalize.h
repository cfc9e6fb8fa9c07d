// Making tensors equal on all ranks, and checking that they still are.
#pragma once

#include <deque>

#include <lockstep/core/tensor/tensor_impl.h>

namespace lockstep::detail {

class Group;

/// Collective, on tensors that the ranks have agreed on: gives them rank 0's values. Small ones travel
/// together.
void broadcast_from_first(Group& group, const std::vector<Tensor>& tensors);

/// Compares parameters across ranks by checksums of their bits, without making the host wait for a GPU.
class DriftCheck {
 public:
  /// Collective, on parameters that the ranks have agreed on.
  void start(Group& group, const std::vector<Tensor>& parameters);
  /// Once per step: the name of a parameter that differs. A GPU's answers are read some steps after they were
  /// asked for, at the same step on all ranks.
  std::optional<std::string> poll();

 private:
  struct Question {
    std::vector<std::string> names;
    std::unique_ptr<kernels::PendingRead>
        extremes;  ///< per name, the largest checksum and minus the smallest
    int64_t due = 0;
  };

  std::deque<Question> questions_;
  int64_t polls_ = 0;
};

}  // namespace lockstep::detail
