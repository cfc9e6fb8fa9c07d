#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace samples {

/// For a run that starts afresh: moves those of `names` that an earlier run has left in `folder` to a new
/// `previous-N` there, and says so. Call it before logging, so that the earlier logs go to the same place.
void keep_earlier_outputs(const std::filesystem::path& folder, const std::vector<std::string>& names);

}  // namespace samples
