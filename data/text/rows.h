#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail {

struct Dialect {
  char separator = '\t';
  /// Whether quotes enclose cells, as in RFC 4180. Otherwise they are characters like any other.
  bool quoting = true;
};

struct Cell {
  /// As the file has it, without the enclosing quotes.
  std::string_view raw;
  bool quoted = false;

  bool empty() const;
  /// Trimmed, and with doubled quotes made single.
  std::string text() const;
};

struct Row {
  static constexpr size_t kMaxCells = 16384;

  int64_t line = 0;
  /// Holds one more than `kMaxCells` if there are too many.
  std::vector<Cell> cells;
  /// A cell opens a quote and does not end with its partner. It was taken literally.
  bool broken_quote = false;
  bool after_blank = false;

  /// The cells that are not empty.
  int64_t filled() const;
};

/// Splits text into rows, and skips the blank ones. It never fails, so that dialects can be tried out.
class RowReader {
 public:
  RowReader(std::string_view text, Dialect dialect) : rest_(text), dialect_(dialect) {}

  bool next(Row& row);

 private:
  Cell next_cell(Row& row);

  std::string_view rest_;
  Dialect dialect_;
  int64_t line_ = 1;
};

/// The first `count` rows, or all that there are.
std::vector<Row> first_rows(std::string_view text, Dialect dialect, size_t count);

}  // namespace lockstep::detail
