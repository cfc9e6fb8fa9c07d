// Prints what ten times a job costs on the CPU, for jobs other than a training step: long loops over slices,
// many saves, large models and large texts. Each size runs in a process of its own, under a cap on memory and
// time.

#include <fstream>
#include <iomanip>
#include <iostream>

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/flags.h"
#include "encoder_decoder/examples.h"
#include "timing.h"

namespace {

using namespace lockstep;
namespace fs = std::filesystem;

constexpr rlim_t kMostBytes = rlim_t{3} << 30;
constexpr unsigned kMostSeconds = 300;

/// Sets up a job of a size, with files in a new folder, and returns the part that is timed.
using Job = std::function<bench::Run(int64_t size, const fs::path& folder)>;

bench::Run slices(int64_t steps, bool create_graph) {
  return [=, x = randn({steps, 32, 256}, {.requires_grad = true})] {
    std::vector<Tensor> sums(steps);
    for (int64_t t = 0; t < steps; ++t) sums[t] = square(x[t]).sum();
    grad(stack(sums).sum(), x, {.create_graph = create_graph});
  };
}

bench::Run saves(int64_t count, const fs::path& folder) {
  return [=] {
    training::Accelerator accelerator({.device = Device::cpu()});
    for (int64_t i = 0; i < count; ++i) accelerator.save_state(folder, {.keep = count});
  };
}

bench::Run modules(int64_t count, const fs::path& folder) {
  return [=] {
    nn::ModuleList<nn::Linear> model;
    for (int64_t i = 0; i < count; ++i) model.append(nn::Linear(4, 4));
    optim::AdamW optimizer(model.parameters());
    training::Accelerator accelerator({.device = Device::cpu()});
    accelerator.prepare("model", model);
    accelerator.prepare("optimizer", optimizer);
    accelerator.load_state(accelerator.save_state(folder));
    model.load_state_dict(model.state_dict());
    optimizer.load_state_dict(optimizer.state_dict());
  };
}

/// Reads and tokenises a file of `bytes`, whose sources have `words` each.
bench::Run pairs(int64_t bytes, int64_t words, const fs::path& folder, const fs::path& model) {
  const std::array vocabulary{"the", "house", "is", "wonderful", "and", "small", "translation", "of"};
  std::ofstream file(folder / "pairs.tsv");
  for (int64_t n = 0; file.tellp() < bytes; file << "\tDas Haus ist wunderbar.\n") {
    for (int64_t i = 0; i < words; ++i, ++n) file << vocabulary[n % 7 + n / 7 % 2] << ' ' << n % 1000 << ' ';
  }
  return [=, tokenizer = model.empty() ? hub::Tokenizer::byt5() : hub::Tokenizer(model)] {
    const t5::Examples examples(data::read_text_pairs(folder / "pairs.tsv"), tokenizer);
  };
}

bench::Run refused_tabs(int64_t count, const fs::path& folder) {
  std::ofstream(folder / "tabs.tsv") << 'a' << std::string(count, '\t') << "b\n";
  return [=] {
    try {
      data::read_text_pairs(folder / "tabs.tsv");
    } catch (const Error&) {
      return;
    }
    throw Error("the line was not refused");
  };
}

struct Cost {
  double ms;
  double mib;  ///< the process's peak
};

Cost measure(const Job& job, int64_t size, const fs::path& scratch) {
  const fs::path folder = scratch / ("lockstep-growth-" + std::to_string(getpid()));
  create_directories(folder);
  auto* ms = static_cast<double*>(
      mmap(nullptr, sizeof(double), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  const pid_t child = ms == MAP_FAILED ? -1 : fork();
  if (child == 0) {
    const rlimit cap = {kMostBytes, kMostBytes};
    setrlimit(RLIMIT_DATA, &cap);
    alarm(kMostSeconds);
    *ms = bench::median_ms(Device::cpu(), {.warm_up = 0, .timed = 1}, job(size, folder));
    _exit(0);
  }
  int status = -1;
  rusage usage = {};
  if (child > 0) wait4(child, &status, 0, &usage);
  remove_all(folder);
  if (status != 0) throw Error("the size " + std::to_string(size) + " failed, or ran into a cap");
  return {*ms, static_cast<double>(usage.ru_maxrss) / 1024};
}

}  // namespace

int main(int argc, char** argv) {
  fs::path model;
  fs::path scratch = fs::temp_directory_path();
  samples::Flags flags("growth",
                       "Prints the time and memory of several jobs, at a size and at ten times that.");
  flags.add("model", model, "A T5 folder whose tokenizer to use; by default texts become bytes");
  flags.add("scratch", scratch, "A folder for the jobs' files");
  return flags.run(argc, argv, [&] {
    const auto report = [&](const char* name, int64_t size, const Job& job) {
      const Cost small = measure(job, size, scratch);
      const Cost large = measure(job, 10 * size, scratch);
      std::cout << std::left << std::setw(22) << name << std::right << std::setw(10) << size << std::fixed
                << std::setprecision(1) << std::setw(10) << small.ms << std::setw(10) << large.ms
                << std::setw(8) << small.mib << std::setw(8) << large.mib << "\n"
                << std::flush;
    };
    std::cout << "job                         size        ms  at 10 x     MiB at 10 x\n" << std::flush;
    report("slices", 200, [](int64_t n, const fs::path&) { return slices(n, false); });
    report("slices, create_graph", 200, [](int64_t n, const fs::path&) { return slices(n, true); });
    report("saves, all kept", 300, saves);
    report("modules", 2000, modules);
    report("bytes of pairs", 10'000'000,
           [&](int64_t n, const fs::path& at) { return pairs(n, 6, at, model); });
    report("bytes of one text", 10'000'000,
           [&](int64_t n, const fs::path& at) { return pairs(1, n / 9, at, model); });
    report("tabs in a line", 5'000'000, refused_tabs);
    return 0;
  });
}
