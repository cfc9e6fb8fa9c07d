// Prints what each workload of the benchmark asks of a GPU, as counted on the emulator.

#include <algorithm>
#include <iostream>

#include <CLI/CLI.hpp>

#include "emulator/memory.h"
#include "table.h"

namespace {

struct Options {
  std::vector<std::string> names;
  bool no_bytes = false;
  bool details = false;
  bool json = false;
  std::string limits;
};

int report(const Options& options) {
  const auto workload = [](const std::string& name) -> const bench::Workload& {
    return *std::ranges::find(bench::workloads(), name, &bench::Workload::name);
  };
  const bool bytes = !options.no_bytes && emulator::counts_kernel_bytes();
  if (options.json && !bytes)
    throw lockstep::Error("--json needs a build with -DLOCKSTEP_CHECKED_EMULATOR=ON");
  std::vector<counts::Row> rows;
  for (const std::string& name : options.names) {
    const counts::Count count = counts::count(workload(name), bytes);
    // What this workload uploaded would be labels, indices or a skip flag to the next one's kernels.
    if (bytes) emulator::zero_device_memory();
    rows.emplace_back(name, count);
    if (options.json) std::cout << counts::json(count) << std::flush;
    if (options.details) std::cout << name << "\n\n" << counts::details(count.steps) << '\n';
  }
  if (!options.json) std::cout << counts::table(rows);
  const std::string excesses = options.limits.empty() ? "" : counts::excesses(rows, options.limits);
  std::cerr << excesses;
  return excesses.empty() ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    std::vector<std::string> all;
    for (const bench::Workload& workload : bench::workloads()) all.push_back(workload.name);
    Options options;
    CLI::App app("Counts the GPU work of one run of each workload, on the emulator.", "count_work");
    app.set_version_flag("--version", "count_work (Lockstep " LOCKSTEP_VERSION ")");
    app.add_option("NAME", options.names, "By default all")->check(CLI::IsMember(all));
    app.add_flag("--no-bytes", options.no_bytes, "Run no kernel, which is much quicker");
    app.add_flag("--details", options.details, "Also list each op's kernels and their launch shapes");
    app.add_flag("--json", options.json, "Print one object for each workload instead of the table")
        ->excludes("--no-bytes", "--details");
    app.add_option("--limits", options.limits, "Fail if a count is above that in this page's table");
    CLI11_PARSE(app, argc, argv);
    if (options.names.empty()) options.names = all;
    return report(options);
  } catch (const std::exception& error) {
    std::cerr << "count_work: " << error.what() << '\n';
    return 1;
  }
}
