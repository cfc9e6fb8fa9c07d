#pragma once

#include <string>

namespace lockstep::detail {

/// Comes before a rank's first call of NCCL, which reads its settings from the environment once. Sets our
/// defaults where the user has not chosen. Returns what is wrong with the user's settings, or nothing.
std::string prepare_nccl_environment();

}  // namespace lockstep::detail
