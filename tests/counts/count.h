#pragma once

#include <string>
#include <vector>

#include "emulator/counting.h"
#include "workloads.h"

namespace counts {

struct Step {
  std::string op;  ///< as a profiler names it
  emulator::Work work;
};

/// What one warm run of a workload asks of the GPU.
struct Count {
  std::vector<Step> steps;
  bool has_kernel_bytes = false;
  int64_t peak_bytes = 0;
  int64_t allocations = 0;
  int64_t waits = 0;
  bool waits_for_itself = false;  ///< and not only for earlier runs

  /// How many steps have a name that starts so.
  int64_t calls_of(std::string_view prefix) const;
  /// Our kernels and the libraries' calls, without copies and fills.
  int64_t launches() const;
  /// One of the bytes of `Work`, summed over our kernels, copies and fills.
  int64_t own_bytes(int64_t emulator::Work::* which) const;
  /// Products of over 1 GFLOP with an operand that is aligned to under 16 bytes.
  int64_t misaligned_gemms() const;
  /// Launches that only change the layout of an activation or its gradient. Needs the kernels' bytes.
  int64_t layout_copies() const;
};

/// From a dry run, after which nothing in the process can be computed any more. The bytes of kernels need a
/// CHECKED build.
Count count(const bench::Workload& workload, bool with_kernel_bytes);

}  // namespace counts
