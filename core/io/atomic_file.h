#pragma once

#include <filesystem>
#include <string>

namespace lockstep::detail {

/// Writes a file beside its destination, and moves it there once it is complete and on disk. Until
/// `commit` has succeeded, whatever is at the destination stays as it was.
class AtomicFile {
 public:
  /// `op` starts the error messages. A symbolic link at `path` is followed.
  AtomicFile(const char* op, const std::filesystem::path& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(const void* data, size_t size);
  void commit();

 private:
  [[noreturn]] void refuse(const std::string& reason) const;
  void check(bool succeeded) const;

  const char* op_;
  std::filesystem::path path_;
  std::filesystem::path destination_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
};

}  // namespace lockstep::detail
