#include <algorithm>

#include <lockstep/data/text/rows.h>
#include <lockstep/data/text/text_file.h>

namespace lockstep::detail {

bool Cell::empty() const { return trim(raw).empty(); }

std::string Cell::text() const {
  const std::string_view trimmed = trim(raw);
  if (!quoted) return std::string(trimmed);
  std::string result;
  for (size_t i = 0; i < trimmed.size(); i += trimmed[i] == '"' ? 2 : 1) result += trimmed[i];
  return result;
}

int64_t Row::filled() const {
  return std::ranges::count_if(cells, [](const Cell& cell) { return !cell.empty(); });
}

bool RowReader::next(Row& row) {
  row.after_blank = false;
  while (!rest_.empty()) {
    // Files that were joined keep their byte-order marks.
    if (rest_.starts_with("\xEF\xBB\xBF")) rest_.remove_prefix(3);
    row.line = line_;
    row.cells.clear();
    row.broken_quote = false;
    for (bool more = true; more;) {
      row.cells.push_back(next_cell(row));
      // The row will be refused, so its other cells do not matter.
      if (row.cells.size() > Row::kMaxCells) rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
      more = rest_.starts_with(dialect_.separator);
      if (!rest_.empty()) rest_.remove_prefix(1);
    }
    ++line_;
    if (row.filled() > 0 || row.cells.size() > Row::kMaxCells) return true;
    row.after_blank = true;
  }
  return false;
}

Cell RowReader::next_cell(Row& row) {
  const auto ends_cell = [&](size_t i) {
    return i >= rest_.size() || rest_[i] == dialect_.separator || rest_[i] == '\n';
  };
  const auto skip_spaces = [&](size_t i) {
    const auto is_space = [&](char c) { return c != dialect_.separator && (c == ' ' || c == '\t'); };
    return static_cast<size_t>(std::find_if_not(rest_.begin() + i, rest_.end(), is_space) - rest_.begin());
  };
  if (const size_t open = skip_spaces(0); dialect_.quoting && !ends_cell(open) && rest_[open] == '"') {
    size_t close = rest_.find('"', open + 1);
    while (close != std::string_view::npos && rest_.substr(close).starts_with("\"\""))
      close = rest_.find('"', close + 2);
    if (close != std::string_view::npos && ends_cell(skip_spaces(close + 1))) {
      const std::string_view inner = rest_.substr(open + 1, close - open - 1);
      line_ += std::ranges::count(inner, '\n');
      rest_.remove_prefix(skip_spaces(close + 1));
      return {inner, true};
    }
    row.broken_quote = true;
  }
  const size_t end =
      std::ranges::find_if(rest_, [&](char c) { return c == dialect_.separator || c == '\n'; }) -
      rest_.begin();
  const Cell cell = {rest_.substr(0, end)};
  rest_.remove_prefix(end);
  return cell;
}

std::vector<Row> first_rows(std::string_view text, Dialect dialect, size_t count) {
  std::vector<Row> rows;
  RowReader reader(text, dialect);
  for (Row row; rows.size() < count && reader.next(row);) rows.push_back(row);
  return rows;
}

}  // namespace lockstep::detail
