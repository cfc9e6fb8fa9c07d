#include "machine.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include <benchmark/benchmark.h>

#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/runtime/config.h>
#if LOCKSTEP_WITH_CUDA
#include <lockstep/kernels/cuda/runtime/check.h>
#include <lockstep/kernels/cuda/runtime/stream.h>
#endif

// Weak, so that one object file serves the real program and the emulated one.
extern "C" [[gnu::weak]] void lockstep_emulator_is_linked();

namespace kernel_bench {
namespace {

class Cpu : public Machine {
 public:
  using Machine::Machine;

  int64_t cache_bytes() const override {
    const benchmark::CPUInfo& cpu = benchmark::CPUInfo::Get();
    int64_t bytes = int64_t{32} << 20;  // a virtual machine may report no caches, or too small a share
    for (const auto& cache : cpu.caches) {
      const int instances = std::max(1, cpu.num_cpus / std::max(1, cache.num_sharing));
      bytes = std::max(bytes, int64_t{cache.size} * instances);
    }
    return bytes;
  }

  void copy(void* to, const void* from, int64_t bytes) const override {
    lockstep::kernels::cpu::parallel_for(bytes, 1, [&](int64_t begin, int64_t end) {
      std::memcpy(static_cast<char*>(to) + begin, static_cast<const char*>(from) + begin, end - begin);
    });
  }

  double seconds(const std::function<void()>& queue) const override {
    const auto start = std::chrono::steady_clock::now();
    queue();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
};

#if LOCKSTEP_WITH_CUDA
using lockstep::kernels::cuda::check;

class Gpu : public Machine {
 public:
  using Machine::Machine;

  int64_t cache_bytes() const override {
    int bytes = 0;
    check(cudaDeviceGetAttribute(&bytes, cudaDevAttrL2CacheSize, device().index()), "cudaDeviceGetAttribute");
    return bytes;
  }

  void copy(void* to, const void* from, int64_t bytes) const override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream()), "cudaMemcpyAsync");
  }

  double seconds(const std::function<void()>& queue) const override {
    cudaStream_t compute = stream();
    const TimingEvent start = make_event();
    const TimingEvent end = make_event();
    check(cudaEventRecord(start.get(), compute), "cudaEventRecord");
    queue();
    check(cudaEventRecord(end.get(), compute), "cudaEventRecord");
    check(cudaEventSynchronize(end.get()), "cudaEventSynchronize");
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "cudaEventElapsedTime");
    return milliseconds / 1e3;
  }

 private:
  // The library's own events are made without timing.
  using TimingEvent = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

  static TimingEvent make_event() {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDefault), "cudaEventCreateWithFlags");
    return {event, cudaEventDestroy};
  }

  cudaStream_t stream() const { return lockstep::kernels::cuda::activate(device()).handle(); }
};
#endif

}  // namespace

std::unique_ptr<Machine> make_machine(lockstep::Device device) {
#if LOCKSTEP_WITH_CUDA
  if (device.is_cuda()) return std::make_unique<Gpu>(device);
#endif
  return std::make_unique<Cpu>(device);
}

bool is_emulated() { return lockstep_emulator_is_linked != nullptr; }

}  // namespace kernel_bench
