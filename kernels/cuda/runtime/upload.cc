#include <lockstep/kernels/cuda/runtime/allocator.h>
#include <lockstep/kernels/cuda/runtime/per_device.h>
#include <lockstep/kernels/runtime/upload.h>

namespace lockstep::kernels::cuda {
namespace {

// One for the process, because cached memory is reused only on the stream that it was allocated on.
struct UploadStream {
  explicit UploadStream(Device device) : stream(device) {}

  Stream stream;
};

}  // namespace

Upload start_upload(Device device, const void* source, size_t bytes) {
  const Stream& stream = per_device<UploadStream>(device).stream;
  // The buffer too belongs to this stream: a block of the compute stream may have queued work still to come.
  const StreamGuard guard(stream);
  Buffer buffer(device, bytes);
  runtime(device).write(buffer.data(), source, bytes);
  return {std::move(buffer), std::make_shared<const Event>(stream)};
}

Buffer finish_upload(Device device, Upload upload) {
  const Stream& stream = activate(device);
  stream.wait(*upload.copied);
  record_stream(upload.buffer.allocation(), stream);
  return std::move(upload.buffer);
}

}  // namespace lockstep::kernels::cuda
