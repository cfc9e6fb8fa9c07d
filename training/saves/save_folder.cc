#include <algorithm>
#include <charconv>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <optional>

#include <lockstep/core/io/atomic_file.h>
#include <lockstep/core/io/files.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/saves/manifest.h>
#include <lockstep/training/saves/save_folder.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "save-";
constexpr std::string_view kDraftPrefix = ".lockstep-";
constexpr const char* kLatest = "latest";

std::string save_name(int64_t number) { return concat(kPrefix, std::setw(6), std::setfill('0'), number); }

/// Unset for a name that `save_name` does not make.
std::optional<int64_t> number_of(std::string_view name) {
  int64_t number = 0;
  if (name.starts_with(kPrefix))
    std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), number);
  if (number > 0 && number < INT64_MAX && name == save_name(number)) return number;
  return {};
}

std::vector<std::string> names_in(const char* op, const fs::path& folder) {
  std::error_code error;
  std::vector<std::string> names = list_folder(folder, error);
  if (error && error != std::errc::no_such_file_or_directory)
    fail(op, ": cannot list the folder '", folder.string(), "': ", error.message());
  return names;
}

/// The newest first.
std::vector<std::string> saves_in(const char* op, const fs::path& folder) {
  std::vector<std::string> names = names_in(op, folder);
  std::erase_if(names, [](const std::string& name) { return !number_of(name); });
  std::ranges::sort(names, std::greater(), [](const std::string& name) { return *number_of(name); });
  return names;
}

void check(const std::error_code& error, const fs::path& folder) {
  if (error) fail("save_state: cannot write to the folder '", folder.string(), "': ", error.message());
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  std::vector<fs::path> missing;
  for (fs::path path = absolute(folder, error); !error && !is_present(path); path = path.parent_path())
    missing.push_back(path);
  if (!error) create_directories(folder, error);
  check(error, folder);
  for (const fs::path& path : missing) check(sync_folder(path.parent_path()), path.parent_path());
}

bool is_ours(const fs::path& save) {
  try {
    std::error_code ignored;
    read_manifest(save);
    return !is_symlink(save, ignored);
  } catch (const Error&) {
    return false;
  }
}

/// The first word of the file, if it is a regular one.
std::string read_latest(const fs::path& file) {
  std::string name;
  std::error_code ignored;
  if (is_regular_file(file, ignored)) std::ifstream(file) >> std::setw(64) >> name;
  return name;
}

}  // namespace

fs::path draft_path(const fs::path& folder, const std::string& name) {
  return folder / concat(kDraftPrefix, name);
}

std::string begin_save(const fs::path& folder) {
  if (folder.empty()) fail("save_state: the folder's name is empty");
  if (is_present(folder / kManifestName) && is_ours(folder))
    fail("save_state: '", folder.string(), "' is a save itself; give the folder that holds the saves");
  make_folder(folder);
  std::error_code error;
  for (const std::string& name : names_in("save_state", folder)) {
    if (name.starts_with(kDraftPrefix) && number_of(name.substr(kDraftPrefix.size())))
      remove_all(folder / name, error);
  }
  const std::vector<std::string> saves = saves_in("save_state", folder);
  std::string name = save_name(saves.empty() ? 1 : *number_of(saves.front()) + 1);
  if (!create_directory(draft_path(folder, name), error) && !error)
    error = std::make_error_code(std::errc::file_exists);
  check(error, folder);
  return name;
}

void publish_save(const fs::path& folder, const std::string& name) {
  // Written in the draft, so that a kill leaves no temporary file among the saves.
  const fs::path draft = draft_path(folder, name);
  write_atomically("save_state", draft / kLatest, name + '\n');

  std::error_code error;
  rename(draft, folder / name, error);
  check(error, folder);
  try {
    check(sync_folder(folder), folder);
    rename(folder / name / kLatest, folder / kLatest, error);
    if (error) fail("save_state: cannot write '", (folder / kLatest).string(), "': ", error.message());
  } catch (const Error&) {
    rename(folder / name, draft, error);
    throw;
  }
  check(sync_folder(folder), folder);
}

void discard_draft(const fs::path& folder, const std::string& name) {
  std::error_code ignored;  // the next save tries again
  remove_all(draft_path(folder, name), ignored);
}

void prune_saves(const fs::path& folder, int64_t keep) {
  const std::vector<std::string> saves = saves_in("save_state", folder);
  if (std::ssize(saves) <= keep) return;
  for (const std::string& name : saves) {
    if (!is_ours(folder / name) || keep-- > 0) continue;
    std::error_code error;
    rename(folder / name, draft_path(folder, name), error);
    if (!error) remove_all(draft_path(folder, name), error);
    if (error)
      std::cerr << concat("lockstep: cannot remove '", (folder / name).string(), "': ", error.message(),
                          '\n');
  }
}

std::vector<std::string> find_saves(const char* op, const fs::path& folder, bool report) {
  std::vector<std::string> saves = saves_in(op, folder);
  const bool has_latest = is_present(folder / kLatest);
  if (saves.empty()) {
    if (is_present(folder / kManifestName) || is_present(folder / (rank_file(0) + ".safetensors")))
      return {""};
    // That the saves are gone must not pass for a run that has not begun.
    if (const std::string name = read_latest(folder / kLatest); number_of(name)) return {name};
    return {};
  }
  if (!has_latest) return saves;
  const auto latest = std::ranges::find(saves, read_latest(folder / kLatest));
  if (latest != saves.end()) {
    std::rotate(saves.begin(), latest, saves.end());  // it, the older ones, and then any newer
  } else if (report) {
    std::cerr << concat("lockstep: '", (folder / kLatest).string(),
                        "' does not name a save of its folder; trying the newest\n");
  }
  return saves;
}

}  // namespace lockstep::detail
