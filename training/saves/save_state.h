#pragma once

// Saving and loading as all ranks do them together. Each function is collective, and fails on all or none.

#include <lockstep/training/saves/snapshot.h>

namespace lockstep::detail {

std::filesystem::path save_run(const RunState& run, const std::filesystem::path& folder, int64_t keep);
void load_run(const RunState& run, const std::filesystem::path& folder);
bool has_save(const dist::ProcessGroup& group, const std::filesystem::path& folder);

}  // namespace lockstep::detail
