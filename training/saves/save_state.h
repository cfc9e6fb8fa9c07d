#pragma once

// Saving and loading as all ranks do them together. Each function is collective, and fails on all or none.
//
// A save has four stages, and all ranks learn the outcome of one before any starts the next:
//
// 1. Each rank takes a snapshot of what it has to write.
// 2. Rank 0 makes a draft folder (save_folder.h).
// 3. Each rank writes its files there, and reports their sizes and checksums.
// 4. Rank 0 writes the manifest, publishes the draft and removes old saves.
//
// A load changes nothing until every rank has verified its files. If rank 1 finds a wrong checksum in
// save-000007, all ranks go on to save-000006.

#include <lockstep/training/saves/save_folder.h>
#include <lockstep/training/saves/snapshot.h>

namespace lockstep::detail {

std::filesystem::path save_run(const RunState& run, SaveFolders& folders, const std::filesystem::path& folder,
                               int64_t keep);
void load_run(const RunState& run, SaveFolders& folders, const std::filesystem::path& folder);
bool has_save(const dist::ProcessGroup& group, const std::filesystem::path& folder);

}  // namespace lockstep::detail
