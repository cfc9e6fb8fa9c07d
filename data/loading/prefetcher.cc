#include <system_error>

#include <lockstep/data/loading/prefetcher.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {

Prefetcher::Prefetcher(BatchMaker maker, int workers) : maker_(std::move(maker)) {
  threads_.reserve(workers);
  try {
    while (std::ssize(threads_) < workers) threads_.emplace_back(&Prefetcher::work, this);
  } catch (const std::system_error& error) {
    stop();
    fail("DataLoader: cannot start ", workers, " threads: ", error.what(), "; lower num_workers");
  }
}

void Prefetcher::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  pushed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Prefetcher::push(DataPosition at) {
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back({.at = at});
  }
  pushed_.notify_one();
}

StagedBatch Prefetcher::pop() {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return jobs_.front().done; });
  Job job = std::move(jobs_.front());
  jobs_.pop_front();
  --started_;
  lock.unlock();
  if (job.failure) std::rethrow_exception(job.failure);
  return std::move(job.batch);
}

void Prefetcher::work() {
  set_num_threads(1);  // else each worker would start a team as large as the machine
  std::unique_lock lock(mutex_);
  while (true) {
    pushed_.wait(lock, [&] { return stopping_ || started_ < jobs_.size(); });
    if (stopping_) return;
    Job& job = jobs_[started_++];
    lock.unlock();
    try {
      job.batch = maker_.make(job.at, stopping_);
    } catch (...) {
      job.failure = std::current_exception();
    }
    lock.lock();
    job.done = true;
    finished_.notify_one();
  }
}

}  // namespace lockstep::detail
