// A kernel's bytes are estimated from some of its blocks. The first counts all that it touches. Each further
// one counts only what no earlier one touched, so that an operand that all share, such as a bias, counts
// once. With 1,000 blocks, of which the first touches 5 kB and the next ones 4 kB more each, that is 5 + 999
// * 4 kB.
#include "emulator/counting.h"

#include <array>
#include <bit>
#include <cstdlib>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "emulator/memory.h"
#include "emulator/program.h"
#include "emulator/settings.h"
#include "emulator/state.h"
#include "emulator/streams.h"

namespace emulator {
namespace {

// Blocks are sampled until they have touched the first amount, so a small launch is counted exactly. If they
// turn out to differ, as for tensors of several sizes, sampling goes on up to the second amount or that many
// blocks.
constexpr int64_t kLeastSampledBytes = 128 << 10;
constexpr int64_t kMostSampledBytes = 32 << 20;
constexpr int64_t kMostSampledBlocks = 64;
constexpr size_t kLargestKeptTransfer = 1 << 20;
constexpr size_t kNarrowestVector = 8;
constexpr size_t kLineBytes = 64;

struct Traffic {
  int64_t all = 0;
  int64_t written = 0;
  int64_t scalar = 0;
};

struct Record {
  bool on = false;
  std::vector<Work> work;
  std::unordered_map<KernelAddress, std::string> names;
  // Of the kernel that runs: by line of memory, a bit for each byte that it has read, and written.
  std::unordered_map<uintptr_t, std::array<uint64_t, 2>> touched;
  Traffic traffic;
};

Record& record() { return immortal<Record>(); }

// Steps of this length visit each block once, and however early they stop, have spread over the grid.
int64_t spreading_step(int64_t blocks) {
  auto step = static_cast<int64_t>(0.618 * static_cast<double>(blocks));
  while (std::gcd(step, blocks) != 1) ++step;
  return step;
}

// A partial result would be garbage to the next kernel, which might take it for an index.
void zero_what_was_written() {
  for (const auto& [line, masks] : record().touched) {
    auto* bytes = reinterpret_cast<std::byte*>(line * kLineBytes);  // NOLINT(performance-no-int-to-ptr)
    for (uint64_t left = masks[1]; left != 0; left &= left - 1) bytes[std::countr_zero(left)] = {};
  }
}

void estimate_bytes(Work& work, const std::function<void(int64_t block)>& run_block) {
  const Traffic& seen = record().traffic = {};
  run_block(0);
  const Traffic first = seen;
  const int64_t step = spreading_step(work.blocks);
  int64_t sampled = 1;
  const auto has_seen_enough = [&] {
    if (sampled < 2 || seen.all < kLeastSampledBytes) return false;
    const int64_t typical = (seen.all - first.all) / (sampled - 1);
    const bool alike = std::abs(typical - first.all) <= first.all / 32;
    return alike || sampled >= kMostSampledBlocks || seen.all >= kMostSampledBytes;
  };
  for (; sampled < work.blocks && !has_seen_enough(); ++sampled) run_block(sampled * step % work.blocks);
  const auto for_all_blocks = [&](int64_t Traffic::* part) {
    return first.*part + (seen.*part - first.*part) * (work.blocks - 1) / std::max<int64_t>(sampled - 1, 1);
  };
  work.bytes = for_all_blocks(&Traffic::all);
  work.written_bytes = for_all_blocks(&Traffic::written);
  work.scalar_bytes = for_all_blocks(&Traffic::scalar);
  if (work.name.find("settle") == std::string::npos) zero_what_was_written();
  record().touched = {};
}

}  // namespace

constinit Mode mode = Mode::kCompute;

void set_mode(Mode wanted) {
  const std::lock_guard lock(state().mutex);
  finish_everything();
  mode = wanted;
  if (mode == Mode::kSampled) expect_sparse_accesses();
}

void record_work(bool on) {
  const std::lock_guard lock(state().mutex);
  finish_everything();
  record().on = on;
}

std::vector<Work> take_work() {
  const std::lock_guard lock(state().mutex);
  finish_everything();
  return std::exchange(record().work, {});
}

bool counts_kernel_bytes() { return checked_build; }

void note_work(Work work) {
  if (record().on) record().work.push_back(std::move(work));
}

bool keeps_transfer(size_t bytes) {
  return mode == Mode::kCompute || (mode == Mode::kSampled && bytes <= kLargestKeptTransfer);
}

void sample_kernel(KernelAddress kernel, int64_t blocks, int64_t threads,
                   const std::function<void(int64_t block)>& run_block) {
  if (!record().on) return;
  std::string& name = record().names[kernel];
  if (name.empty()) name = kernel_name(kernel);
  Work work{.name = name, .blocks = blocks, .threads = threads};
  if (mode == Mode::kSampled) estimate_bytes(work, run_block);
  note_work(std::move(work));
}

void note_access(bool writes, const void* address, size_t size) {
  if (!is_device_address(address)) return;
  Record& all = record();
  const auto first = reinterpret_cast<uintptr_t>(address);
  for (uintptr_t at = first, count = 0; at < first + size; at += count) {
    count = std::min(first + size - at, kLineBytes - at % kLineBytes);
    const uint64_t mask = ~uint64_t{0} >> (kLineBytes - count) << at % kLineBytes;
    uint64_t& known = all.touched[at / kLineBytes][writes ? 1 : 0];
    const int fresh = std::popcount(mask & ~std::exchange(known, known | mask));
    all.traffic.all += fresh;
    if (writes) all.traffic.written += fresh;
    if (size < kNarrowestVector) all.traffic.scalar += fresh;
  }
}

}  // namespace emulator
