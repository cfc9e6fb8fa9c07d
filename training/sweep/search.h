#pragma once

#include <lockstep/training/sweep/config.h>

namespace lockstep::detail {

/// The settings of the trial that follows `history`, or nothing at the end of a grid. They depend on the
/// arguments alone, which is what lets a sweep resume.
std::optional<training::Config> suggest(const SweepConfig& sweep, uint64_t seed,
                                        const std::vector<training::TrialResult>& history);

}  // namespace lockstep::detail
