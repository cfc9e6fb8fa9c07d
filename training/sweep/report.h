#pragma once

#include <lockstep/training/sweep/config.h>

namespace lockstep::detail {

/// The best first and the failed ones last; equals keep their order.
std::vector<training::TrialResult> ranked(const SweepConfig& sweep,
                                          std::vector<training::TrialResult> results);

/// One line, without its end.
std::string describe_trial(const training::TrialResult& result);

/// Lines that each end in a line break, for results that are ranked.
std::string ranked_table(const SweepConfig& sweep, const std::vector<training::TrialResult>& results);

}  // namespace lockstep::detail
