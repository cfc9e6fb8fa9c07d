// Counting the work of programs that are too large to compute here. See docs/performance.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace emulator {

enum class Mode {
  kCompute,
  /// Nothing runs, and every copy to the host gives zeros. Device memory is meaningless from then on.
  kDry,
  /// The same, but while work is listed, a few blocks of each CHECKED kernel run to show what it reads and
  /// writes. They see arrays of zeros. Only what steers kernels is kept: small copies to the device, which
  /// carry tables, and what the kernel that settles an optimizer's step has decided.
  kSampled,
};

/// For the whole process, after running what is pending. Outside `kCompute`, a new stream sees as many
/// multiprocessors as an H100 has, and a device has room for any workload.
void set_mode(Mode mode);

/// One launch, library call, copy or fill.
struct Work {
  std::string name;
  int64_t blocks = 0;  ///< 0 unless it is a kernel.
  int64_t threads = 0;
  /// Each byte that it reads, once, plus each that it writes. For a kernel these three need `kSampled`.
  int64_t bytes = 0;
  int64_t written_bytes = 0;
  int64_t scalar_bytes = 0;  ///< Moved by accesses of under 8 bytes.
  int64_t flops = 0;         ///< Of a matrix product.
  int64_t alignment = 0;     ///< Of a matrix product's worst operand, in bytes.
};

/// The name of a convolution that computes its weights' gradient.
inline constexpr const char* kWeightGradientWork = "cudnnBackendExecute (weight gradient)";

/// Starts to list work, outside `kCompute`, or stops.
void record_work(bool on);
/// Runs what is pending, and returns what was listed since the last call.
std::vector<Work> take_work();
/// Whether the loads and stores of kernels can be seen.
bool counts_kernel_bytes();

// For the rest of the emulator, under its lock.

extern constinit Mode mode;

/// Lists a library call, a copy or a fill.
void note_work(Work work);
/// Whether a copy to the device or a fill of this size is really done.
bool keeps_transfer(size_t bytes);
/// In place of running a kernel: lists it, and runs those of its blocks that the mode asks for.
void sample_kernel(void (*kernel)(), int64_t blocks, int64_t threads,
                   const std::function<void(int64_t block)>& run_block);
/// For each load and store of such a block.
void note_access(bool writes, const void* address, size_t size);

}  // namespace emulator
