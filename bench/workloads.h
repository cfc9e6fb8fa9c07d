#pragma once

#include <string>
#include <vector>

#include <lockstep/lockstep.h>

#include "timing.h"

namespace bench {

struct Setup {
  lockstep::Device device;
  /// Of forward and backward. The two updates are always those of fp16 training.
  lockstep::DType precision;
  /// Is handed one run of the workload, to repeat and measure.
  std::function<void(const Run& run)> measure;
};

struct Workload {
  std::string name;
  void (*start)(const Setup& setup);
  Runs runs;
};

/// The real models among them are larger on a GPU than on the CPU.
const std::vector<Workload>& workloads();

/// How often cuBLASLt or cuDNN declines during one eager `run`.
int64_t count_fallbacks(const Run& run);

}  // namespace bench
