#include <list>
#include <map>
#include <mutex>

#include <lockstep/kernels/cuda/runtime/check.h>
#include <lockstep/kernels/cuda/runtime/fault_record.h>
#include <lockstep/kernels/cuda/runtime/out_of_memory.h>
#include <lockstep/kernels/cuda/runtime/per_device.h>

namespace lockstep::kernels::cuda {
namespace {

struct Spares {
  explicit Spares(Device /*device*/) {}

  std::mutex mutex;
  std::list<FaultRecord> records;
};

// A thread's hold on a record. Giving it back makes no CUDA call, so it is safe after `main`.
class Lease {
 public:
  explicit Lease(const Stream& stream) : spares_(per_device<Spares>(stream.device())) {
    const std::lock_guard lock(spares_.mutex);
    if (spares_.records.empty()) spares_.records.emplace_back();
    spares_.records.front().clear(stream);
    held_.splice(held_.end(), spares_.records, spares_.records.begin());
  }
  ~Lease() {
    const std::lock_guard lock(spares_.mutex);
    spares_.records.splice(spares_.records.end(), held_);
  }

  FaultRecord& record() { return held_.front(); }

 private:
  Spares& spares_;
  std::list<FaultRecord> held_;
};

thread_local std::map<int, Lease> leases_by_device;

void* allocate_record() {
  void* data = nullptr;
  check(cudaMalloc(&data, sizeof(Fault)), "cudaMalloc");
  return data;
}

}  // namespace

FaultRecord& FaultRecord::of_this_thread(const Stream& stream) {
  return leases_by_device.try_emplace(stream.device().index(), stream).first->second.record();
}

FaultRecord* FaultRecord::find(Device device) {
  const auto found = leases_by_device.find(device.index());
  return found == leases_by_device.end() ? nullptr : &found->second.record();
}

Fault* FaultRecord::on(const Stream& stream) const {
  if (stream.id() != cleared_on_) stream.wait(*cleared_);
  return static_cast<Fault*>(data_);
}

void FaultRecord::clear(const Stream& stream) {
  if (data_ == nullptr) data_ = retry_with_empty_cache(stream.device(), allocate_record);
  check(cudaMemsetAsync(data_, 0, sizeof(Fault), stream.handle()), "cudaMemsetAsync");
  cleared_ = Event(stream);
  cleared_on_ = stream.id();
}

}  // namespace lockstep::kernels::cuda
