#pragma once

#include <deque>
#include <functional>

#include <lockstep/training/tracker.h>

namespace lockstep::detail {

/// Hands what is logged to the trackers, in order. A GPU's tensors are copied out behind its work, and their
/// entry is held until that copy is long done, so that logging never waits.
class LogQueue {
 public:
  LogQueue() = default;
  LogQueue(const LogQueue&) = delete;
  LogQueue& operator=(const LogQueue&) = delete;
  /// The trackers may be gone by now, so entries that are still held are only reported.
  ~LogQueue();

  /// Starts a `WandbTracker`, so that what it lacks is an error before training begins.
  void add_tracker(training::Tracker& tracker);

  void log(int64_t step, const std::map<std::string, TensorOrScalar>& values);
  void log_image(int64_t step, const std::string& name, const Tensor& image);
  void log_text(int64_t step, const std::string& name, const std::string& text);
  void log_config(const training::Config& config);

  /// Tells it that a training step has been queued, which is how entries age.
  void count_step();
  /// Waits for all entries, and has the trackers write them out.
  void flush();

 private:
  struct Entry {
    std::function<void(training::Tracker&)> write;
    int64_t due = 0;  ///< the value of `steps_` from which writing will not wait
  };

  void push(bool on_gpu, std::function<void(training::Tracker&)> write);
  void write_due();
  void write_oldest();

  std::vector<training::Tracker*> trackers_;
  std::deque<Entry> entries_;
  int64_t steps_ = 0;
};

}  // namespace lockstep::detail
