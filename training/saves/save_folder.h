#pragma once

// A folder of numbered saves and a `latest` file. One rank manages it, and a kill between any two of its
// system calls leaves every save either whole or out of sight.
//
// Example: save 7 is written in `.lockstep-save-000007`, renamed to `save-000007`, and only then named in
// `latest`. An old save is renamed back to a draft before its files are deleted. Loading ignores drafts, and
// the next save removes them.

#include <filesystem>
#include <string>
#include <vector>

namespace lockstep::detail {

/// Makes `folder` if need be, clears away unfinished saves, and makes the draft of the next. Returns the name
/// that it will have.
std::string begin_save(const std::filesystem::path& folder);
/// Where a save is while it is being written or removed.
std::filesystem::path draft_path(const std::filesystem::path& folder, const std::string& name);
/// Gives the draft its name and makes it the latest. After an error the previous save still is.
void publish_save(const std::filesystem::path& folder, const std::string& name);
void discard_draft(const std::filesystem::path& folder, const std::string& name);
/// Removes all but the `keep` newest of the saves that have our manifest. A failure is only reported.
void prune_saves(const std::filesystem::path& folder, int64_t keep);

/// The saves to try, in order, relative to `folder`; an empty name if that is a save itself. With `report`, a
/// `latest` that cannot be followed is mentioned on stderr.
std::vector<std::string> find_saves(const char* op, const std::filesystem::path& folder, bool report);

}  // namespace lockstep::detail
