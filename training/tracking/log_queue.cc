#include <cstring>
#include <exception>
#include <iostream>

#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/tracking/log_queue.h>
#include <lockstep/training/wandb_tracker.h>

namespace lockstep::detail {

using training::Tracker;

namespace {

/// In steps. Queueing a step already waits for the GPU to finish the step this many before it, so a copy
/// that was started before that one has arrived.
constexpr int64_t kLag = 9;
/// Bounds the memory of a loop that logs without stepping.
constexpr size_t kMaxEntries = 1024;

/// The values that a tensor has now, on their way to the CPU.
class HostCopy {
 public:
  explicit HostCopy(const Tensor& tensor) : host_(allocate("log", tensor.shape(), tensor.dtype(), {})) {
    if (tensor.device().is_cpu() || tensor.numel() == 0) {
      host_.copy_(tensor.detach());
      return;
    }
    const Tensor dense = tensor.detach().contiguous();
    read_ = kernels::runtime(dense.device()).start_read(data(dense), byte_size(dense));
  }

  const Tensor& get() {
    if (read_) std::memcpy(data(host_), read_->wait(), byte_size(host_));
    read_.reset();
    return host_;
  }

 private:
  Tensor host_;
  std::unique_ptr<kernels::PendingRead> read_;
};

}  // namespace

LogQueue::~LogQueue() {
  if (entries_.empty() || std::uncaught_exceptions() > 0) return;
  std::cerr << concat("lockstep: the last ", entries_.size(),
                      " log calls were not written; call end_training() before the accelerator ends\n");
}

void LogQueue::add_tracker(Tracker& tracker) {
  // A new virtual function of `Tracker` would call any `start` that a user's tracker happens to have.
  if (auto* wandb = dynamic_cast<training::WandbTracker*>(&tracker)) wandb->start();
  trackers_.push_back(&tracker);
}

void LogQueue::log(int64_t step, const std::map<std::string, TensorOrScalar>& values) {
  if (trackers_.empty()) return;
  std::map<std::string, double> numbers;
  std::map<std::string, std::shared_ptr<HostCopy>> copies;
  for (const auto& [name, value] : values) {
    if (value.is_scalar() || value.tensor().device().is_cpu()) {
      numbers[name] = value.is_scalar() ? value.real() : value.tensor().item();
    } else {
      copies[name] = std::make_shared<HostCopy>(value.tensor());
    }
  }
  push(!copies.empty(), [step, numbers, copies](Tracker& tracker) mutable {
    for (const auto& [name, copy] : copies) numbers[name] = copy->get().item();
    tracker.log(step, numbers);
  });
}

void LogQueue::log_image(int64_t step, const std::string& name, const Tensor& image) {
  if (trackers_.empty()) return;
  push(image.device().is_cuda(), [step, name, copy = std::make_shared<HostCopy>(image)](Tracker& tracker) {
    tracker.log_image(step, name, copy->get());
  });
}

void LogQueue::log_text(int64_t step, const std::string& name, const std::string& text) {
  push(false, [step, name, text](Tracker& tracker) { tracker.log_text(step, name, text); });
}

void LogQueue::log_config(const training::Config& config) {
  push(false, [config](Tracker& tracker) { tracker.log_config(config); });
}

void LogQueue::push(bool on_gpu, std::function<void(Tracker&)> write) {
  entries_.push_back({std::move(write), steps_ + (on_gpu ? kLag : 0)});
  write_due();
}

void LogQueue::count_step() {
  ++steps_;
  write_due();
}

void LogQueue::write_due() {
  while (!entries_.empty() && (entries_.front().due <= steps_ || entries_.size() > kMaxEntries))
    write_oldest();
}

void LogQueue::write_oldest() {
  // Taken out first, so that an entry which a tracker refuses does not block those behind it.
  const Entry entry = std::move(entries_.front());
  entries_.pop_front();
  for (Tracker* tracker : trackers_) entry.write(*tracker);
}

void LogQueue::flush() {
  while (!entries_.empty()) write_oldest();
  for (Tracker* tracker : trackers_) tracker->flush();
}

}  // namespace lockstep::detail
