#pragma once

#include <filesystem>
#include <memory>

namespace lockstep::detail {

/// Keeps other runs from saving into a folder. It is a lock on the folder itself, so it leaves no file
/// behind, and ends with the process. Network file systems may apply it only within one machine.
class FolderLock;

/// The lock of an existing `folder`, or null if another process holds it. If this process does, it is shared
/// with `may_share`, and else null too.
std::shared_ptr<const FolderLock> lock_folder(const std::filesystem::path& folder, bool may_share);

}  // namespace lockstep::detail
