#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {

/// A text file as an editor or a spreadsheet saved it, turned into UTF-8 whose lines end in '\n'. A Markdown
/// code fence around it is blanked, so lines keep their numbers.
class TextFile {
 public:
  /// `op` starts the error messages. `path` may be a pipe.
  TextFile(const char* op, std::filesystem::path path, int64_t max_mebibytes);

  std::string_view text() const { return text_; }
  const std::filesystem::path& path() const { return path_; }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(op_, ": cannot read '", path_.string(), "': ", parts...);
  }
  template <class... Parts>
  [[noreturn]] void refuse_line(int64_t line, const Parts&... parts) const {
    refuse("line ", line, ": ", parts...);
  }

 private:
  std::string read(int64_t max_mebibytes) const;
  std::string decode(std::string_view bytes) const;

  const char* op_;
  std::filesystem::path path_;
  std::string text_;
};

/// Without white space, no-break spaces and byte-order marks at either end.
std::string_view trim(std::string_view text);
/// Only ASCII letters change.
std::string lowercase(std::string_view text);
/// In quotes, on one line, and cut short if it is long: for messages.
std::string excerpt(std::string_view text);

}  // namespace lockstep::detail
