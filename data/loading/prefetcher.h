#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#include <lockstep/data/loading/batch_maker.h>
#include <lockstep/kernels/runtime/fork.h>

namespace lockstep::detail {

/// Threads that make batches in any order, and hand them over in the order asked for. One thread calls it.
class Prefetcher {
 public:
  Prefetcher(BatchMaker maker, int workers);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  /// Waits only for the samples that are being read.
  ~Prefetcher() { stop(); }

  /// In a child of `fork` it has no threads, and may have been copied in mid-change. It must not even be
  /// destroyed.
  bool is_inherited() const { return process_.is_inherited(); }

  void push(DataPosition at);
  /// Waits for the oldest batch, and returns it or throws what making it threw.
  StagedBatch pop();

  /// Batches pushed and not popped.
  int64_t pending() const { return std::ssize(jobs_); }
  /// The position of the last one pushed. Needs one to be pending.
  DataPosition newest() const { return jobs_.back().at; }

 private:
  struct Job {
    DataPosition at;
    bool done = false;
    StagedBatch batch = {};
    std::exception_ptr failure = {};
  };

  void work();
  void stop();

  const ProcessMark process_ = {};
  const BatchMaker maker_;
  std::mutex mutex_;
  std::condition_variable pushed_;
  std::condition_variable finished_;
  // Only the caller changes the list, so it alone may look without the lock. A job that has been started
  // belongs to its worker until it is done, and a deque never moves it.
  std::deque<Job> jobs_;
  size_t started_ = 0;  ///< how many of `jobs_`
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> threads_;
};

struct DeleteUnlessInherited {
  void operator()(const Prefetcher* prefetcher) const {
    if (!prefetcher->is_inherited()) delete prefetcher;
  }
};

}  // namespace lockstep::detail
