// Prints one workload's median time, the most that tensors held at once, and how far the process grew. On a
// GPU it adds how often one run falls back from cuBLASLt or cuDNN.

#include <algorithm>
#include <fstream>
#include <iostream>

#include "common/flags.h"
#include "workloads.h"

using namespace lockstep;

namespace {

/// A line of /proc/self/status, such as "VmRSS:".
double status_mib(const std::string& name) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != name) continue;
  double kib = 0;
  if (!(status >> kib)) throw Error("/proc/self/status has no " + name);
  return kib / 1024;
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<std::string> names;
  for (const bench::Workload& workload : bench::workloads()) names.push_back(workload.name);
  std::string name = names.front();
  std::optional<Device> chosen;
  std::optional<DType> precision;
  bool list = false;
  samples::Flags flags("workloads", "Prints a workload's median time and peak memory, as JSON.");
  flags.add("name", name, "The workload", names);
  flags.add("device", chosen, "By default a GPU if there is one");
  flags.add("precision", precision, "By default bf16 on a GPU and fp32 on the CPU");
  flags.add("list", list, "Prints the workloads' names instead");
  return flags.run(argc, argv, [&] {
    if (list) {
      for (const std::string& each : names) std::cout << each << '\n';
      return 0;
    }
    const bench::Workload& workload = *std::ranges::find(bench::workloads(), name, &bench::Workload::name);
    const Device device = chosen ? *chosen : Device::best();
    double time = 0;
    int64_t fallbacks = 0;
    const auto measure = [&](const bench::Run& run) {
      // First, since an eager run may not fit beside the memory that a captured one keeps.
      if (device.is_cuda()) fallbacks = bench::count_fallbacks(run);
      reset_peak_memory_stats(device);
      time = bench::median_ms(device, workload.runs, run);
    };
    manual_seed(0);
    const double resident = status_mib("VmRSS:");
    workload.start({device, precision.value_or(device.is_cuda() ? DType::BF16 : DType::F32), measure});
    std::cout << R"({"ms": )" << time << R"(, "mib": )" << bench::peak_mib(device) << R"(, "resident_mib": )"
              << status_mib("VmHWM:") - resident;
    if (device.is_cuda()) std::cout << R"(, "fallbacks": )" << fallbacks;
    std::cout << "}\n";
    return 0;
  });
}
