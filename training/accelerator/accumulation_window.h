#pragma once

// Gradient accumulation: several micro-batches, each with a backward, make one step.
//
// Every backward here is weighted (by 1 unless the user says otherwise), and all prepared parameters share
// one total. So the step sees the weighted mean over the window, however short the last window of an epoch
// is, and also for a parameter that only some micro-batches reach. Only the backward that fills the window
// reduces over the ranks.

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
  /// What its losses were, as one character, for `check_differentiated`.
  char losses() const { return static_cast<char>(losses_); }
  /// Given the greatest of all ranks' `losses`: refuses a window in which no loss required a gradient, unless
  /// all weighed nothing.
  static void check_differentiated(char most);

  /// Before `end`, if no step has used the gradients: lets them adjust the loss scale.
  void discard();
  /// Clears the gradients, and starts the next window.
  void end();

 private:
  struct Member {
    Tensor tensor;
    std::shared_ptr<TotalGroup> own_total_group;
  };
  /// What the losses of this window were. Over the window and over the ranks, the highest counts.
  enum class Losses : char { Weightless = '0', Constant, Differentiable };

  void check_room() const;
  void join_total_group();

  int64_t length_;
  std::shared_ptr<LossScale> scale_;
  Reducer* reducer_;

  std::shared_ptr<TotalGroup> total_group_ = std::make_shared<TotalGroup>();
  std::vector<Member> members_;
  std::unordered_set<const Leaf*> leaves_;  ///< theirs
  TotalInUse total_;  ///< kept from the first backward on, even while no member has a gradient

  int64_t count_ = 0;
  bool full_ = false;
  bool spoiled_ = false;  ///< by a backward that failed part of the way
  Losses losses_ = Losses::Weightless;
};

}  // namespace lockstep::detail
