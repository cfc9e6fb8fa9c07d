#pragma once

// A run never overwrites the files of an earlier one in its folder. It moves them to `previous-N` there.

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace lockstep::detail {

/// The `previous-N` in `folder`, the largest N first.
std::vector<std::filesystem::path> previous_folders(const std::filesystem::path& folder);

/// Moves `names` from `folder`, in their order, and returns where to. That is the `previous-N` after the last
/// one with a file of this kind, so that the kinds which one run has left end up together. `op` starts the
/// errors.
std::filesystem::path move_to_previous(const char* op, const std::filesystem::path& folder,
                                       const std::vector<std::string>& names,
                                       const std::function<bool(const std::string& name)>& is_of_this_kind);

/// `rename`, with an error that names both.
void move_file(const char* op, const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace lockstep::detail
