#pragma once

#include <lockstep/training/saves/snapshot.h>

namespace lockstep::detail {

/// Collective: puts what was read from `save` into the run. If it does not fit on any rank, all throw, with
/// the run as it was.
void restore(const RunState& run, Snapshot snapshot, const std::filesystem::path& save);

}  // namespace lockstep::detail
