#include <cstring>
#include <iomanip>

#include <fcntl.h>
#include <unistd.h>

#include <lockstep/kernels/runtime/capture.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {
namespace {

/// In a program that starts with a standard stream closed, the next file or socket would get its number,
/// whoever opens it, and then receive what is printed. So each such number is taken, by a file that refuses
/// that use.
[[gnu::constructor]] void hold_standard_streams() {
  for (const int number : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(number, F_GETFD) < 0) open("/dev/null", number == STDIN_FILENO ? O_WRONLY : O_RDONLY);
  }
}

std::string mebibytes(double bytes) {
  return detail::concat(std::fixed, std::setprecision(1), bytes / 0x1p20, " MiB");
}

}  // namespace

void Fault::raise() const {
  detail::fail(op, ": index ", value, " is out of range; it must be at least 0 and below ", bound);
}

bool Buffer::reserve(Device device, size_t bytes) {
  // A graph needs memory from its own pool, which stays when this buffer grows later.
  if (owner_ == &runtime(device) && bytes <= allocation_.bytes && current_capture == nullptr) return false;
  *this = Buffer(device, bytes);
  return true;
}

const void* DeviceTable::assign_bytes(Device device, const void* rows, size_t bytes) {
  if (bytes == 0) return nullptr;
  if (current_capture != nullptr && device.is_cuda()) return current_capture->constant(rows, bytes);
  if (buffer_.reserve(device, bytes)) sent_.clear();
  if (sent_.size() != bytes || std::memcmp(sent_.data(), rows, bytes) != 0) {
    runtime(device).write(buffer_.data(), rows, bytes);
    sent_.assign(static_cast<const char*>(rows), static_cast<const char*>(rows) + bytes);
  }
  return buffer_.data();
}

void raise_out_of_memory(Device device, size_t bytes, const MemoryStats& stats, const std::string& more) {
  throw OutOfMemoryError(detail::concat("out of memory on ", device, ": asked for ", mebibytes(bytes),
                                        " with ", mebibytes(stats.live_bytes), " in use and ",
                                        mebibytes(stats.cached_bytes), " cached", more,
                                        "; use a smaller batch or free other tensors"));
}

CUstream_st* stream_of(Device device) {
  if (device.is_cpu()) detail::fail("current_stream: the CPU has no stream; run its kernel directly");
  runtime(device);  // refuses a device that does not exist
  if constexpr (kWithCuda) return cuda::stream_handle(device);
  return nullptr;
}

}  // namespace lockstep::kernels
