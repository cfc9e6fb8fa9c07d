#pragma once

// A sharded loader's position has to be equal on all ranks, but taking a batch is not a collective call. If
// one rank takes an extra one, it trains on other ranks' samples from then on. So the ranks compare positions
// at each step.

#include <map>
#include <string>
#include <vector>

#include <lockstep/core/autograd/answer.h>
#include <lockstep/training/accelerator/prepared.h>

namespace lockstep::detail {

class LoaderPositions {
 public:
  /// A line for each sharded loader that this rank has used since the last `note_step`.
  std::string describe(const Prepared& prepared) const;
  void note_step(const Prepared& prepared);

  /// Given each rank's lines, throws `MismatchError` if a loader that all have used stands at different
  /// places. One that only some have used, as for a preview, does not feed the step.
  static void compare(const Answers& answers);

 private:
  std::map<std::string, int64_t> batches_at_step_;
};

}  // namespace lockstep::detail
