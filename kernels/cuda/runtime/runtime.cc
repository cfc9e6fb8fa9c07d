#include <algorithm>
#include <cstring>

#include <lockstep/kernels/cuda/runtime/allocator.h>
#include <lockstep/kernels/cuda/runtime/capture.h>
#include <lockstep/kernels/cuda/runtime/check.h>
#include <lockstep/kernels/cuda/runtime/fault_record.h>
#include <lockstep/kernels/cuda/runtime/per_device.h>
#include <lockstep/kernels/cuda/runtime/staging.h>

namespace lockstep::kernels::cuda {
namespace {

// Large transfers go in pieces, so that they pin little memory and an upload overlaps its own staging.
constexpr size_t kPiece = size_t{8} << 20;

class CudaRuntime final : public Runtime {
 public:
  explicit CudaRuntime(Device device) : device_(device), allocator_(per_device<Allocator>(device)) {}

  Allocation allocate(size_t bytes) override {
    if (bytes == 0) return {};
    const Stream& stream = activate(device_);
    return capture() != nullptr ? capture()->allocate(bytes) : allocator_.allocate(bytes, stream.id());
  }

  void release(const Allocation& allocation) noexcept override {
    capture() != nullptr ? capture()->release(allocation) : allocator_.release(allocation);
  }

  MemoryStats memory_stats() override { return allocator_.stats(); }

  void empty_cache() override {
    allocator_.empty_cache();
    pinned_.trim();
  }

  void zero(void* data, size_t bytes) override {
    if (bytes > 0) check(cudaMemsetAsync(data, 0, bytes, activate(device_).handle()), "cudaMemsetAsync");
  }

  void write(void* data, const void* source, size_t bytes) override {
    const Stream& stream = activate(device_);
    if (capture() != nullptr) return capture()->write(data, source, bytes);
    for (size_t done = 0; done < bytes; done += kPiece) {
      Staging(pinned_, std::min(kPiece, bytes - done))
          .upload(stream, static_cast<char*>(data) + done, static_cast<const char*>(source) + done);
    }
  }

  void read(void* destination, const void* data, size_t bytes) override {
    refuse_read_in_capture("synchronize");
    const Stream& stream = activate(device_);
    FaultRecord* record = FaultRecord::find(device_);
    if (record == nullptr) return read_pieces(stream, destination, data, bytes);
    // Queued first, so that the one wait for the data covers it.
    Staging fetched(pinned_, sizeof(Fault));
    fetched.download(stream, record->on(stream));
    read_pieces(stream, destination, data, bytes);
    Fault fault;
    std::memcpy(&fault, fetched.data(), sizeof fault);
    if (fault.pending == 0) return;
    record->clear(stream);
    fault.raise();
  }

  std::unique_ptr<PendingRead> start_read(const void* data, size_t bytes) override {
    refuse_read_in_capture("a copy to the host");
    const Stream& stream = activate(device_);
    auto staging = std::make_unique<Staging>(pinned_, bytes);
    staging->download(stream, data);
    return staging;
  }

  Fault* fault() override {
    const Stream& stream = activate(device_);
    return capture() != nullptr ? capture()->fault() : FaultRecord::of_this_thread(stream).on(stream);
  }

 private:
  StreamCapture* capture() const { return StreamCapture::current(device_); }

  void read_pieces(const Stream& stream, void* destination, const void* data, size_t bytes) {
    if (bytes == 0) stream.synchronize();
    for (size_t done = 0; done < bytes; done += kPiece) {
      const size_t size = std::min(kPiece, bytes - done);
      Staging piece(pinned_, size);
      piece.download(stream, static_cast<const char*>(data) + done);
      std::memcpy(static_cast<char*>(destination) + done, piece.wait(), size);
    }
  }

  Device device_;
  Allocator& allocator_;
  PinnedPool pinned_;
};

}  // namespace

Runtime& runtime(Device device) { return per_device<CudaRuntime>(device); }

}  // namespace lockstep::kernels::cuda
