// Reports each kernel's bytes or FLOPs per second, and its share of a ceiling measured in the same run.

#include <iostream>
#include <string_view>

#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/version.h>

#include "meter.h"

namespace kernel_bench {
namespace {

using lockstep::Device;
using lockstep::detail::concat;

// Large enough that one launch takes far longer than starting it.
constexpr Sizes kCpuSizes{
    .rows = 4096, .columns = 1024, .batch = 64, .channels = 64, .image_side = 32, .gemm_side = 2048};
constexpr Sizes kGpuSizes{
    .rows = 32768, .columns = 1024, .batch = 256, .channels = 128, .image_side = 32, .gemm_side = 8192};

struct Options {
  std::optional<Device> device;
  bool quick = is_emulated();  // the emulator is never timed
};

void print_help() {
  std::cout << "kernel_bench [--device=cpu|cuda] [--quick] [Google Benchmark flags]\n"
               "  --device  By default a GPU if there is one\n"
               "  --quick   Runs each kernel on tiny arrays, and measures nothing\n\n";
  benchmark::PrintDefaultHelp();
}

/// Takes our flags, and hands the rest to Google Benchmark.
Options parse(int argc, char** argv) {
  Options options;
  std::vector<char*> rest{argv[0]};
  for (int i = 1; i < argc; ++i) {
    constexpr std::string_view kDevice = "--device=";
    const std::string argument = argv[i];
    if (argument == "--quick") {
      options.quick = true;
    } else if (argument.starts_with(kDevice)) {
      options.device = Device(argument.substr(kDevice.size()));
    } else if (argument == "--device" && i + 1 < argc) {
      options.device = Device(argv[++i]);
    } else {
      rest.push_back(argv[i]);
    }
  }
  std::string no_file = "--benchmark_out=";  // a results file would hold times
  if (options.quick) rest.push_back(no_file.data());
  auto count = static_cast<int>(rest.size());
  rest.push_back(nullptr);
  benchmark::Initialize(&count, rest.data(), print_help);
  if (count > 1) lockstep::detail::fail("unknown argument '", rest[1], "'; see --help");
  return options;
}

class NamesOnly : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& /*context*/) override {
    std::cout << "Quick run" << (is_emulated() ? ", linked to the CUDA emulator" : "")
              << ": tiny sizes and one iteration. It measures nothing, and saves nothing.\n";
    return true;
  }

  void ReportRuns(const std::vector<Run>& runs) override {
    if (!runs.empty()) std::cout << "ran " << runs.front().run_name.function_name << '\n';
  }
};

/// Returns how many cases matched the filter.
size_t run(Device device, bool quick) {
  const auto machine = make_machine(device);
  const Sizes sizes = quick ? Sizes{} : device.is_cuda() ? kGpuSizes : kCpuSizes;
  Cases cases = update_cases(sizes);
  for (Case& subject : op_cases(sizes, device)) cases.push_back(std::move(subject));

  Meter meter(*machine, sizes, quick);
  for (const Case& subject : cases) {
    auto* entry = benchmark::RegisterBenchmark(
        subject.name.c_str(), [&meter, &subject](benchmark::State& state) { meter.measure(subject, state); });
    entry->UseManualTime()->Unit(benchmark::kMicrosecond);
    if (quick) entry->Iterations(1);
  }
  benchmark::AddCustomContext("device", concat(device));
  benchmark::AddCustomContext("device_cache_bytes", concat(machine->cache_bytes()));
  if (device.is_cpu()) benchmark::AddCustomContext("threads", concat(lockstep::get_num_threads()));
  NamesOnly names;
  return quick ? benchmark::RunSpecifiedBenchmarks(&names) : benchmark::RunSpecifiedBenchmarks();
}

}  // namespace
}  // namespace kernel_bench

int main(int argc, char** argv) {
  if (argc == 2 && argv[1] == std::string_view("--version")) {
    std::cout << "kernel_bench (Lockstep " LOCKSTEP_VERSION ")\n";
    return 0;
  }
  try {
    const auto [device, quick] = kernel_bench::parse(argc, argv);
    const size_t matched = kernel_bench::run(device ? *device : lockstep::Device::best(), quick);
    benchmark::Shutdown();
    return matched > 0 ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << "kernel_bench: " << error.what() << '\n';
    return 1;
  }
}
