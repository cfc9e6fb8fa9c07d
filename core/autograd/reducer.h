#pragma once

// On several ranks, a backward and a step have to communicate, but `core/` and `optim/` lie below `dist/`. So
// they call this interface, which they find through the leaves, and dist/replicas/bucket_reducer.h implements
// it.
//
// The invariant: all ranks make the collective calls in the same order, or all of them get an error.

#include <span>

#include <lockstep/core/autograd/answer.h>
#include <lockstep/core/tensor.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep::detail {

struct Leaf;
class BackwardWeight;

/// Keeps gradients equal across ranks.
class Reducer {
 public:
  struct BackwardPlan {
    std::span<Leaf* const> targets;  ///< the leaves that it will reach on this rank
    std::span<const Tensor> inputs;  ///< what it was narrowed to, if anything
    const BackwardWeight& weights;   ///< not applied yet
    bool sync = false;
  };

  /// A collective use of some gradients.
  struct Use {
    std::string action;  ///< in words, with every setting that the ranks have to share
    std::span<Leaf* const> leaves;
    bool is_step = false;
  };

  virtual ~Reducer() = default;

  // A backward calls these in order. With `sync`, the first and the last are collective.

  /// Before the backward has changed anything, so that a refusal leaves every true gradient as it was.
  virtual void begin_backward(const BackwardPlan& plan, const std::shared_ptr<class LossScale>& scale) = 0;
  /// The leaf has had its last contribution.
  virtual void gradient_ready(const Leaf& leaf) = 0;
  virtual void end_backward() = 0;
  /// In place of `end_backward`, after an exception.
  virtual void abandon_backward(const std::string& why) noexcept = 0;

  /// Collective: reduces the gradients that have not been. Returns whether, on any rank, one of the leaves
  /// is local and has a gradient.
  virtual bool reduce(const Use& use) = 0;
  /// Collective, after `reduce`: sums a small tensor over the ranks, in place and without a host wait.
  virtual void share(const Tensor& values) = 0;
  /// Collective: the ranks' payloads, once all have called this with the same action.
  virtual Answers agree(const std::string& action, const std::string& payload, const Merge& merge) = 0;
};

/// Goes before anything collective.
inline void refuse_ranks_in_capture(const char* op) {
  if (kernels::current_capture == nullptr) return;
  fail(op, ": a CudaGraph cannot be captured with several ranks; call the function directly there");
}

/// The reducer that this thread attached to last. It serves a sync backward that reaches no covered leaf
/// on this rank, since on others it may.
inline thread_local std::weak_ptr<Reducer> latest_reducer;

}  // namespace lockstep::detail
