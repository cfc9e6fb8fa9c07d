#pragma once

// A folder of numbered saves and a `latest` file. One rank manages it, and a kill between any two of its
// system calls leaves every save either whole or out of sight.
//
// Example: save 7 is written in `.lockstep-save-000007`, renamed to `save-000007`, and only then named in
// `latest`. An old save is renamed back to a draft before its files are deleted. Loading ignores drafts, and
// the next save removes them.
//
// The invariant: a run deletes only its own saves, which are those that it wrote, the one that it resumed
// from, and those before that one. Any other save, and any damaged one, moves to `previous-N`.

#include <filesystem>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/training/saves/folder_lock.h>
#include <lockstep/training/saves/manifest.h>

namespace lockstep::detail {

/// What one run knows of one folder.
class SaveFolder {
 public:
  explicit SaveFolder(std::filesystem::path path) : path_(std::move(path)) {}

  /// The run has loaded the save of this name, after finding those that are `damaged`.
  void note_load(const std::string& name, uint32_t manifest_crc32, const std::vector<std::string>& damaged);

  /// Makes the folder if need be, locks it, and makes the draft of the next save. Returns the name that it
  /// will have.
  std::string begin_save();
  /// Moves other runs' saves aside, gives the draft its name and makes it the latest. After an error no save
  /// is lost.
  void publish(const std::string& name);
  /// Removes this run's saves but for the `keep` newest intact ones. A failure is only reported.
  void prune(int64_t keep);

  void unlock() { lock_.reset(); }

 private:
  struct OwnSave {
    uint32_t manifest_crc32;  ///< tells it from another run's save of the same number
    std::optional<FileTime> known_intact = {};
  };

  void lock();
  void scan();
  bool check_intact(int64_t number);
  void move_aside(const std::vector<int64_t>& numbers, const char* what) const;

  std::filesystem::path path_;
  std::shared_ptr<const FolderLock> lock_;
  std::map<int64_t, OwnSave> own_;  ///< by number
  std::optional<std::pair<int64_t, uint32_t>>
      resumed_;                        ///< a save's number and checksum, until the next scan
  std::vector<int64_t> damaged_;       ///< as a load found them
  std::vector<int64_t> foreign_;       ///< as the last scan found them, oldest first
  std::optional<std::string> latest_;  ///< as this run last read or wrote it
  bool has_saved_ = false;             ///< since it last loaded
  int64_t last_number_ = 0;
};

/// All the folders that a run has saved into or loaded from.
class SaveFolders {
 public:
  /// Only the last few that were asked for stay locked, so that a folder per epoch does not use up the
  /// descriptors.
  SaveFolder& operator[](const std::filesystem::path& folder);
  void unlock();

 private:
  std::map<std::filesystem::path, SaveFolder> by_path_;
  std::list<SaveFolder*> recent_;
};

/// Where a save is while it is being written or removed.
std::filesystem::path draft_path(const std::filesystem::path& folder, const std::string& name);
void discard_draft(const std::filesystem::path& folder, const std::string& name);

/// The saves to try, in order, relative to `folder`; an empty name if that is a save itself. With `report`, a
/// `latest` that cannot be followed is mentioned on stderr.
std::vector<std::string> find_saves(const char* op, const std::filesystem::path& folder, bool report);

}  // namespace lockstep::detail
