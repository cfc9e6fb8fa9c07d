#pragma once

#include <filesystem>
#include <string_view>
#include <utility>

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
  struct Progress {
    int64_t bytes = 0;
    uint32_t crc = 0;
  };

  class Descriptor {
   public:
    explicit Descriptor(int number = -1) : number_(number) {}
    Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
    Descriptor& operator=(Descriptor other) noexcept {
      std::swap(number_, other.number_);
      return *this;
    }
    ~Descriptor();

    int number() const { return number_; }
    bool is_open() const { return number_ >= 0; }

   private:
    int number_;
  };

  void begin();
  void write(std::string_view bytes);
  void resume(const std::filesystem::path& log, Progress progress);
  std::vector<std::filesystem::path> logs_in(const std::filesystem::path& folder) const;
  std::filesystem::path find(Progress progress) const;
  void move_aside() const;
  void move(const std::filesystem::path& from, const std::filesystem::path& to) const;
  Descriptor open_locked(const std::filesystem::path& path, int flags) const;
  void check(bool succeeded, const std::filesystem::path& path) const;
  void check(const std::error_code& error, const std::filesystem::path& path) const;

  LogFormat format_;
  std::filesystem::path folder_;
  std::filesystem::path path_;
  Descriptor file_;
  Progress written_;
  int64_t synced_ = 0;
};

}  // namespace lockstep::detail
