#include "count.h"

#include <algorithm>

#include <lockstep/kernels/runtime/trace.h>

#include "emulator/emulator.h"

namespace counts {
namespace {

using namespace lockstep;
using bench::Run;

// A step reads the status of the step eight before it, so an optimizer's ninth is its first ordinary one.
constexpr int kRunsBeforeRoutine = 9;

/// Lists the work of its lifetime under the ops that asked for it.
class Recorder final : kernels::Tracer {
 public:
  explicit Recorder(std::vector<Step>& steps) : steps_(steps) {
    emulator::record_work(true);
    kernels::current_tracer = this;
  }
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() {
    collect();
    kernels::current_tracer = nullptr;
    emulator::record_work(false);
  }

 private:
  uint64_t open(kernels::SpanKind kind, const char* name, Device /*device*/) override {
    collect();
    const bool is_nested = kind == kernels::SpanKind::Kernel && !ops_.empty();
    const std::string suffix = kind == kernels::SpanKind::Backward ? " backward" : "";
    ops_.push_back(is_nested ? ops_.back() : name + suffix);
    return ops_.size();
  }

  void close(uint64_t /*span*/) noexcept override {
    collect();
    ops_.pop_back();
  }

  void collect() {
    for (emulator::Work& work : emulator::take_work())
      steps_.push_back({ops_.empty() ? "none" : ops_.back(), std::move(work)});
  }

  std::vector<Step>& steps_;
  std::vector<std::string> ops_;
};

bool is_library_call(const emulator::Work& work) {
  return work.name.starts_with("cublasLt") || work.name.starts_with("cudnn");
}

// A copy with strides that writes as many bytes as it reads is neither a cast nor a broadcast.
bool only_moves_elements(const emulator::Work& work) {
  const auto is = [&](const char* part) { return work.name.find(part) != std::string::npos; };
  return is("Copy") && (is("rows_kernel") || is("strided_kernel")) && work.bytes == 2 * work.written_bytes;
}

}  // namespace

int64_t Count::calls_of(std::string_view prefix) const {
  return std::ranges::count_if(steps, [&](const Step& step) { return step.work.name.starts_with(prefix); });
}

int64_t Count::launches() const { return std::ssize(steps) - calls_of("cudaMem"); }

int64_t Count::own_bytes(int64_t emulator::Work::* which) const {
  int64_t bytes = 0;
  for (const Step& step : steps) bytes += is_library_call(step.work) ? 0 : step.work.*which;
  return bytes;
}

int64_t Count::misaligned_gemms() const {
  return std::ranges::count_if(
      steps, [](const Step& step) { return step.work.flops > 1'000'000'000 && step.work.alignment < 16; });
}

int64_t Count::layout_copies() const {
  int64_t copies = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    const bool is_of_weights = i > 0 && steps[i - 1].work.name == emulator::kWeightGradientWork;
    if (only_moves_elements(steps[i].work) && !is_of_weights) ++copies;
  }
  return copies;
}

Count count(const bench::Workload& workload, bool with_kernel_bytes) {
  const Device gpu = Device::cuda();
  Count count{.steps = {}, .has_kernel_bytes = with_kernel_bytes};
  const auto measure = [&](const Run& run) {
    for (int i = 0; i < kRunsBeforeRoutine; ++i) run();
    const emulator::Counters before = emulator::counters();
    run();
    const emulator::Counters after = emulator::counters();
    count.allocations =
        after.device_mallocs + after.pinned_mallocs - before.device_mallocs - before.pinned_mallocs;
    count.waits = after.host_waits - before.host_waits;
    count.waits_for_itself = after.newest_awaited > before.enqueued;
    reset_peak_memory_stats(gpu);
    const Recorder recorder(count.steps);
    run();
    count.peak_bytes = memory_stats(gpu).peak_bytes;
  };
  emulator::set_mode(with_kernel_bytes ? emulator::Mode::kSampled : emulator::Mode::kDry);
  manual_seed(0);
  workload.start({.device = gpu, .precision = DType::BF16, .measure = measure});
  empty_cache(gpu);
  return count;
}

}  // namespace counts
