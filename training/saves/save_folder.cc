#include <algorithm>
#include <charconv>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <optional>

#include <lockstep/core/io/atomic_file.h>
#include <lockstep/core/io/files.h>
#include <lockstep/core/io/previous.h>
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

/// Of a save that this library has written and can read. A link counts as none, since it is the user's.
std::optional<uint32_t> manifest_checksum(const fs::path& save) {
  try {
    std::error_code ignored;
    if (!is_symlink(save, ignored)) return read_manifest(save).crc32;
  } catch (const Error&) {
    return {};
  }
  return {};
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

void SaveFolder::note_load(const std::string& name, uint32_t manifest_crc32,
                           const std::vector<std::string>& damaged) {
  latest_ = read_latest(path_ / kLatest);
  has_saved_ = false;
  if (const std::optional<int64_t> number = number_of(name)) resumed_ = {*number, manifest_crc32};
  for (const std::string& each : damaged) {
    if (const std::optional<int64_t> number = number_of(each)) damaged_.push_back(*number);
  }
}

/// A run that has loaded the folder's present state may take over from another accelerator of this process.
void SaveFolder::lock() {
  const std::string latest = read_latest(path_ / kLatest);
  const bool is_overtaken = latest != latest_ && number_of(latest) && !own_.contains(*number_of(latest));
  const bool may_share = (lock_ || latest_) && !is_overtaken;
  // Where the lock does not reach across machines, `latest` still shows that another run has been here.
  const bool is_refused = has_saved_ && is_overtaken;
  lock_ = is_refused ? nullptr : lock_folder(path_, may_share);
  if (lock_) return;
  fail("save_state: another run ", is_refused ? "has saved" : "is saving", " into '", path_.string(),
       "'; give each run a folder of its own");
}

/// Clears away unfinished saves, and sorts the others into this run's and foreign ones.
void SaveFolder::scan() {
  std::error_code ignored;
  const bool resumes = resumed_ && manifest_checksum(path_ / save_name(resumed_->first)) == resumed_->second;
  std::map<int64_t, OwnSave> own;
  foreign_.clear();
  last_number_ = 0;
  for (const std::string& name : names_in("save_state", path_)) {
    if (name.starts_with(kDraftPrefix) && number_of(name.substr(kDraftPrefix.size())))
      remove_all(path_ / name, ignored);
    const std::optional<int64_t> number = number_of(name);
    if (!number) continue;
    last_number_ = std::max(last_number_, *number);
    if (std::ranges::count(damaged_, *number) != 0) continue;
    const std::optional<uint32_t> checksum = manifest_checksum(path_ / name);
    const auto known = own_.find(*number);
    if (known != own_.end() && (!checksum || checksum == known->second.manifest_crc32)) {
      own.insert(*known);
    } else if (checksum) {
      // One that still holds its `latest` is from a kill of the resumed run, just before it was published.
      if (resumes && (*number <= resumed_->first || is_present(path_ / name / kLatest))) {
        own[*number] = {*checksum};
      } else {
        foreign_.push_back(*number);
      }
    }
  }
  std::ranges::sort(foreign_);
  own_ = std::move(own);
  resumed_.reset();
}

std::string SaveFolder::begin_save() {
  if (is_present(path_ / kManifestName) && manifest_checksum(path_))
    fail("save_state: '", path_.string(), "' is a save itself; give the folder that holds the saves");
  make_folder(path_);
  lock();
  // Listing thousands of saves each time would make a long run quadratic, so then it takes a sign of a
  // change.
  constexpr size_t kMostListed = 16;
  const auto is_there = [&](int64_t number) { return is_present(path_ / save_name(number)); };
  if (!has_saved_ || own_.size() < kMostListed || !is_there(last_number_) || is_there(last_number_ + 1))
    scan();

  std::string name = save_name(last_number_ + 1);
  discard_draft(path_, name);
  std::error_code error;
  if (!create_directory(draft_path(path_, name), error) && !error)
    error = std::make_error_code(std::errc::file_exists);
  check(error, path_);
  return name;
}

void SaveFolder::move_aside(const std::vector<int64_t>& numbers, const char* what) const {
  // `latest` goes first, and the newest save last: whatever a kill leaves here, the newest still loads.
  std::vector<std::string> names;
  const std::string latest = read_latest(path_ / kLatest);
  for (const int64_t number : numbers) {
    if (!is_present(path_ / save_name(number))) continue;
    names.push_back(save_name(number));
    if (names.back() == latest) names.insert(names.begin(), kLatest);
  }
  if (names.empty()) return;
  const fs::path target = move_to_previous(
      "save_state", path_, names, [](const std::string& name) { return number_of(name).has_value(); });
  std::cerr << concat("lockstep: moved ", what, " to '", target.string(), "'\n");
}

void SaveFolder::publish(const std::string& name) {
  // Written in the draft, so that a kill leaves no temporary file among the saves.
  const fs::path draft = draft_path(path_, name);
  write_atomically("save_state", draft / kLatest, name + '\n');
  move_aside(damaged_, "the saves that were damaged");
  damaged_.clear();
  move_aside(foreign_, "the saves that this run did not resume from");
  foreign_.clear();
  std::error_code error;
  rename(draft, path_ / name, error);
  check(error, path_);
  try {
    check(sync_folder(path_), path_);
    rename(path_ / name / kLatest, path_ / kLatest, error);
    if (error) fail("save_state: cannot write '", (path_ / kLatest).string(), "': ", error.message());
  } catch (const Error&) {
    rename(path_ / name, draft, error);
    throw;
  }
  own_[++last_number_] = {manifest_checksum(path_ / name).value_or(0), FileTime::clock::now()};
  latest_ = name;
  has_saved_ = true;
  check(sync_folder(path_), path_);
}

/// Whether this run's save of that number is still whole. One that is not stops being this run's, and moves
/// aside.
bool SaveFolder::check_intact(int64_t number) {
  const fs::path save = path_ / save_name(number);
  const FileTime now = FileTime::clock::now();
  try {
    verify_save(save, own_.at(number).known_intact);
    own_.at(number).known_intact = now;
    return true;
  } catch (const Error& damage) {
    own_.erase(number);
    if (is_present(save)) move_aside({number}, concat("a damaged save (", damage.what(), ")").c_str());
    return false;
  }
}

void SaveFolder::prune(int64_t keep) {
  // Checking every save that stays would make each one cost as much as `keep` of them.
  constexpr int64_t kMostChecked = 4;
  const int64_t wanted = std::min(keep, kMostChecked);
  try {
    // The newest has just been written.
    for (int64_t intact = 1; intact < wanted && std::ssize(own_) > keep;) {
      if (check_intact(std::next(own_.rbegin(), intact)->first)) ++intact;
    }
  } catch (const Error& error) {
    std::cerr << concat("lockstep: ", error.what(), '\n');
    return;
  }
  while (std::ssize(own_) > keep) {
    const auto oldest = own_.extract(own_.begin());
    const std::string name = save_name(oldest.key());
    if (manifest_checksum(path_ / name) != oldest.mapped().manifest_crc32)
      continue;  // it was moved or replaced
    std::error_code error;
    rename(path_ / name, draft_path(path_, name), error);
    if (!error) remove_all(draft_path(path_, name), error);
    if (error)
      std::cerr << concat("lockstep: cannot remove '", (path_ / name).string(), "': ", error.message(), '\n');
  }
}

SaveFolder& SaveFolders::operator[](const fs::path& folder) {
  constexpr size_t kMostLocked = 16;
  std::error_code error;
  fs::path path = absolute(folder, error);
  if (!error) path = weakly_canonical(path / "", error);
  path = error ? folder : path.has_filename() ? path : path.parent_path();
  SaveFolder& found = by_path_.try_emplace(path, path).first->second;
  recent_.remove(&found);
  recent_.push_front(&found);
  if (recent_.size() > kMostLocked) {
    recent_.back()->unlock();
    recent_.pop_back();
  }
  return found;
}

void SaveFolders::unlock() {
  for (SaveFolder* folder : recent_) folder->unlock();
}

void discard_draft(const fs::path& folder, const std::string& name) {
  std::error_code ignored;  // the next save tries again
  remove_all(draft_path(folder, name), ignored);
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
