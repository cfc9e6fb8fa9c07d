#include <charconv>
#include <iostream>

#include <lockstep/kernels/device.h>
#include <lockstep/kernels/runtime/config.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/kernels/runtime/processor.h>
#include <lockstep/kernels/runtime/profiling.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep {
namespace {

// Here, because every program that computes links this file. It runs before other static initialisers.
[[gnu::constructor(101)]] void check_processor_first() { kernels::check_processor(); }

kernels::FoundGpus find_gpus() {
  if constexpr (kernels::kWithCuda) return kernels::cuda::find_gpus();
  return {.count = 0, .why_none = "this build has no CUDA backend; install the CUDA Toolkit and rebuild"};
}

}  // namespace

Device::Device(const std::string& name) {
  if (name == "cpu") return;
  int index = 0;
  bool valid = name == "cuda";
  if (name.starts_with("cuda:")) {
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + 5, end, index);
    valid = parsed.ec == std::errc() && parsed.ptr == end;
  }
  if (!valid) detail::fail("Device: unknown device '", name, "'; use cpu, cuda or cuda:N");
  *this = cuda(index);
}

Device Device::cuda(int index) {
  const kernels::FoundGpus gpus = find_gpus();
  if (gpus.count == 0) detail::fail("Device: cannot use cuda: ", gpus.why_none);
  if (index < 0 || index >= gpus.count) {
    detail::fail("Device: cannot use cuda:", index, "; the GPUs here are numbered 0 to ", gpus.count - 1);
  }
  Device device;
  device.index_ = index;
  return device;
}

Device Device::best() {
  const kernels::FoundGpus gpus = find_gpus();
  if (gpus.count > 0) return cuda();
  if (kernels::kWithCuda) std::cerr << "lockstep: running on the CPU: " << gpus.why_none << '\n';
  return cpu();
}

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.is_cpu() ? out << "cpu" : out << "cuda:" << device.index();
}

int cuda_device_count() { return find_gpus().count; }
void synchronize(Device device) { kernels::runtime(device).synchronize(); }
MemoryStats memory_stats(Device device) { return kernels::runtime(device).memory_stats(); }
void empty_cache(Device device) { kernels::runtime(device).empty_cache(); }

void reset_peak_memory_stats(Device device) {
  if constexpr (kernels::kWithCuda) {
    if (device.is_cuda()) return kernels::cuda::reset_peak_memory(device);
  }
  kernels::cpu::reset_peak_memory();
}

kernels::Runtime& kernels::runtime(Device device) {
  if constexpr (kWithCuda) {
    if (device.is_cuda()) return cuda::runtime(device);
  }
  return cpu::runtime();
}

}  // namespace lockstep
