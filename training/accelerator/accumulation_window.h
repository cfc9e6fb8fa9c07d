#pragma once

#include <unordered_set>

#include <lockstep/core/autograd/leaf.h>

namespace lockstep::detail {

/// The backward calls between two steps, and the gradients that they leave on the prepared parameters.
class AccumulationWindow {
 public:
  /// `scale` and `reducer` may be null.
  AccumulationWindow(int64_t length, std::shared_ptr<LossScale> scale, Reducer* reducer);
  AccumulationWindow(const AccumulationWindow&) = delete;
  AccumulationWindow& operator=(const AccumulationWindow&) = delete;
  /// Gives the parameters back to their own optimizers' weight totals.
  ~AccumulationWindow();

  /// Makes these share the window's total weight, and lose their gradients when it ends.
  void add(const std::vector<Tensor>& parameters);

  /// `is_last` fills the window whatever its count.
  void backward(const Tensor& loss, BackwardOptions options, bool is_last);
  bool is_empty() const { return count_ == 0 && !spoiled_; }
  bool is_full() const { return full_; }
  /// Refuses `op` unless the window is full, or empty.
  void check_full(const char* op) const;
  void check_empty(const std::string& op) const;
  /// Collective: refuses a window in which no rank's loss required a gradient, unless all weighed nothing.
  void check_differentiated() const;
  /// Clears the gradients, and starts the next window.
  void end();

 private:
  struct Member {
    Tensor tensor;
    std::shared_ptr<WeightGroup> own_cohort;
  };
  /// What the losses of this window were, the most telling last.
  enum class Losses : char { Weightless = '0', Constant, Differentiable };

  void check_room() const;
  void join_cohort();
  bool reaches_member(const Tensor& loss, const std::vector<Tensor>& inputs) const;
  void count_weight(const TensorOrScalar& weight, Device device);

  int64_t length_;
  std::shared_ptr<LossScale> scale_;
  Reducer* reducer_;

  std::shared_ptr<WeightGroup> cohort_ = std::make_shared<WeightGroup>();
  std::vector<Member> members_;
  std::unordered_set<const Leaf*> leaves_;  ///< theirs
  Tensor stand_in_;  ///< a member's substitute, which counts the weight of a loss that reaches none

  int64_t count_ = 0;
  bool full_ = false;
  bool spoiled_ = false;  ///< by a backward that failed part of the way
  Losses losses_ = Losses::Weightless;
};

}  // namespace lockstep::detail
