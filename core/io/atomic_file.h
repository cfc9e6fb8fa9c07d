#pragma once

#include <filesystem>

#include <lockstep/core/io/file_descriptor.h>

namespace lockstep::detail {

/// Writes a file beside its destination, and moves it there once it is complete and on disk. Until
/// `commit` has succeeded, whatever is at the destination stays as it was.
class AtomicFile {
 public:
  /// `op` starts the error messages. A symbolic link at `path` is followed.
  AtomicFile(const char* op, const std::filesystem::path& path);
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
  FileDescriptor file_;
};

/// An `AtomicFile` for content that is in memory already.
void write_atomically(const char* op, const std::filesystem::path& path, std::string_view bytes);

}  // namespace lockstep::detail
