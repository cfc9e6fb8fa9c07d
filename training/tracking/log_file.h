#pragma once

// A run that is killed has logged past its last save, and logs those steps again when it resumes. For the log
// to equal that of an unbroken run, a save holds the log's length and checksum, and loading cuts it back.
//
// Invariant: a log is cut only if its start matches that checksum. Any other log in the folder is moved to
// `previous-N`, and never overwritten.
//
// Example: the save at step 100 records 4,000 bytes, and the run dies at step 130 with 5,200. Loading checks
// the first 4,000 bytes, truncates the file there, and step 101 is appended.

#include <lockstep/core/io/file_descriptor.h>
#include <lockstep/core/io/files.h>
#include <lockstep/core/tensor.h>

namespace lockstep::detail {

/// What tells one kind of log from another.
struct LogFormat {
  /// Starts the messages.
  const char* op = nullptr;
  /// Whether readers would take a file of this name for part of the log.
  bool (*is_log)(const std::string& name) = nullptr;
  /// The name for a new log, or for one that was called `before` and has been cut back.
  std::string (*name)(const std::string& before) = nullptr;
  /// The first bytes of a new log.
  std::string (*header)() = nullptr;
  /// A folder of files that records refer to, which moves with the log.
  const char* attachments = nullptr;
};

/// A file that grows by whole records, and that can go back to where a checkpoint found it. It touches
/// nothing until the first record or `load_state_dict`.
class LogFile {
 public:
  LogFile(const LogFormat& format, const std::filesystem::path& folder);

  const std::filesystem::path& folder() const { return folder_; }
  /// Where the next record will start. It begins the log if that has not been done.
  int64_t end();
  void append(std::string_view record);
  /// Waits until all records are on disk.
  void sync();

  /// The length and a checksum, by which the log is known again.
  StateDict state_dict();
  /// Returns whether the log was found, and now ends where it did. Otherwise the next record begins a new
  /// one.
  bool load_state_dict(const StateDict& state);

 private:
  void begin();
  void write(std::string_view bytes);
  void resume(const std::filesystem::path& log, FileDigest saved);
  std::vector<std::filesystem::path> logs_in(const std::filesystem::path& folder) const;
  std::filesystem::path find(FileDigest saved) const;
  void move_aside() const;
  FileDescriptor open_locked(const std::filesystem::path& path, int flags) const;
  void check(const std::error_code& error, const std::filesystem::path& path) const;

  LogFormat format_;
  std::filesystem::path folder_;
  std::filesystem::path path_;
  FileDescriptor file_;
  FileDigest written_;
  uint64_t synced_ = 0;  ///< how many of the written bytes are on disk
};

}  // namespace lockstep::detail
