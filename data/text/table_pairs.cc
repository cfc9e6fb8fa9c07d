// Pairs in TSV or CSV: a title or none, a header or none, and then a pair in each row.

#include <algorithm>
#include <span>

#include <lockstep/data/text/dialect.h>
#include <lockstep/data/text/table_pairs.h>

namespace lockstep::detail {
namespace {

struct Header {
  int64_t line = 0;
  /// Up to the last column that has a name.
  std::vector<std::string> names;
  size_t cells = 0;
  PairColumns columns;
};

std::vector<std::string> filled_texts(const Row& row) {
  std::vector<std::string> texts = cell_texts(row);
  std::erase(texts, "");
  return texts;
}

bool is_comment(const Row& row) { return trim(row.cells[0].raw).starts_with('#'); }

class TableReader {
 public:
  TableReader(const TextFile& file, const data::TextPairOptions& options)
      : file_(file), options_(options), table_(sniff_table(file, options)) {}

  std::vector<data::TextPair> read() const {
    const std::vector<Row> top = first_rows(table_.text, table_.dialect, kMaxTitleRows + 1);
    if (top.empty()) return {};
    const std::optional<Header> header = find_header(top);
    const int64_t first_line = header ? header->line + 1 : first_pair_line(top);
    std::vector<data::TextPair> pairs;
    RowReader reader(table_.text, table_.dialect);
    for (Row row; reader.next(row);) {
      if (row.line < first_line) continue;
      if (row.cells.size() > Row::kMaxCells)
        file_.refuse_line(row.line, "it has more than ", Row::kMaxCells, " columns");
      if (row.broken_quote) {
        file_.refuse_line(row.line,
                          "a cell starts with a quote but does not end with its partner; put the "
                          "whole cell in quotes, and double those inside it");
      }
      if (!header) {
        pairs.push_back(unnamed_pair(row));
      } else if (std::vector<std::string> texts = cell_texts(row); texts != header->names) {
        // Files that were joined repeat their header.
        pairs.push_back(named_pair(row, std::move(texts), *header));
      }
    }
    return pairs;
  }

 private:
  std::string separator_name() const {
    const char separator = table_.dialect.separator;
    if (separator == '\t') return "tab";
    return separator == ',' ? "comma" : separator == ';' ? "semicolon" : excerpt({&separator, 1});
  }

  std::optional<Header> find_header(std::span<const Row> top) const {
    std::optional<Header> found;
    // The first row that is more likely a pair than part of a title.
    const Row* pair = nullptr;
    for (const Row& row : top) {
      const std::vector<std::string> names = cell_texts(row);
      const std::optional<PairColumns> columns = find_pair_columns(names, options_);
      if (columns && columns->certain) {
        if (pair != nullptr) {
          file_.refuse_line(pair->line, "this could be a pair, or a title above the header on line ",
                            row.line, "; remove it, or move it below the header");
        }
        return Header{row.line, names, row.cells.size(), *columns};
      }
      if (columns && pair == nullptr && !found) {
        found = Header{row.line, names, row.cells.size(), *columns};
      } else if (pair == nullptr && row.filled() >= 2 && !is_comment(row) &&
                 !filled_texts(row)[0].ends_with(':')) {
        pair = &row;
      }
      // Pairs follow this header, so it is not a title above another.
      if (found && pair != nullptr) break;
    }
    if (!found && !options_.source.empty()) {
      file_.refuse_line(top[0].line, "no header here or in the next ", kMaxTitleRows,
                        " rows has the columns '", options_.source, "' and '", options_.target, "'");
    }
    if (!found) return {};
    // Under rows that could be pairs themselves, a doubtful header needs a blank row to set it apart.
    for (size_t i = 0; top[i].line < found->line; ++i) {
      if (top[i].filled() >= 2 && std::ranges::none_of(top.subspan(i + 1), [&](const Row& row) {
            return row.after_blank && row.line <= found->line;
          })) {
        refuse_doubtful(*std::ranges::find(top, found->line, &Row::line));
      }
    }
    return found;
  }

  /// Without a header, only a blank row or a '#' tells a title from a pair that has lost its separator.
  int64_t first_pair_line(std::span<const Row> top) const {
    size_t first = 0;
    for (size_t i = 1; i < top.size() && top[i - 1].filled() == 1; ++i) {
      if (top[i].after_blank || (first == i - 1 && is_comment(top[i - 1]))) first = i;
    }
    if (top[first].filled() == 2 && resembles_header(filled_texts(top[first]))) refuse_doubtful(top[first]);
    // A header under a title with a separator in it.
    for (const Row& row : top.subspan(first + 1).first(std::min<size_t>(top.size() - first - 1, 5))) {
      if (row.after_blank && find_pair_columns(cell_texts(row), {})) refuse_doubtful(row);
    }
    return top[first].line;
  }

  [[noreturn]] void refuse_doubtful(const Row& row) const {
    const std::vector<std::string> texts = filled_texts(row);
    file_.refuse_line(row.line, excerpt(texts[0]), " and ", excerpt(texts[1]),
                      " could be a header or a pair; start the file with a header that calls the columns "
                      "'source' and 'target'");
  }

  data::TextPair unnamed_pair(const Row& row) const {
    std::vector<std::string> texts = filled_texts(row);
    if (texts.size() == 1) {
      file_.refuse_line(row.line, "expected a source and a target with a ", separator_name(),
                        " between them, but found only ", excerpt(texts[0]),
                        "; complete the pair, or remove the line");
    }
    if (texts.size() > 2) {
      file_.refuse_line(row.line, "expected 2 columns, but found ", texts.size(),
                        "; put quotes around text that has a ", separator_name(),
                        " in it, or add a header that calls two columns 'source' and 'target'");
    }
    return {std::move(texts[0]), std::move(texts[1])};
  }

  data::TextPair named_pair(const Row& row, std::vector<std::string> texts, const Header& header) const {
    const auto [source, target] = std::pair(header.columns.source, header.columns.target);
    const size_t width = header.names.size();
    // Among other columns, a cell too many or too few may have shifted the two that matter.
    const bool too_many =
        texts.size() > width || (width > 2 && texts.size() == width && row.cells.size() > header.cells);
    const bool too_few = row.cells.size() < width && std::max(source, target) > 1;
    if (too_many || too_few) {
      file_.refuse_line(row.line, "it has ", row.cells.size(), " columns, but the header on line ",
                        header.line, " has ", width,
                        too_many ? "; put quotes around text that has a " + separator_name() + " in it" : "");
    }
    texts.resize(width);
    for (const size_t column : {source, target}) {
      if (texts[column].empty()) {
        file_.refuse_line(row.line, "the column ", excerpt(header.names[column]),
                          " is empty; complete the pair, or remove the line");
      }
    }
    if (texts[source] == header.names[target] && texts[target] == header.names[source])
      file_.refuse_line(row.line, "the header comes again with its columns swapped; give all rows one order");
    return {std::move(texts[source]), std::move(texts[target])};
  }

  const TextFile& file_;
  const data::TextPairOptions& options_;
  Table table_;
};

}  // namespace

std::vector<data::TextPair> read_table_pairs(const TextFile& file, const data::TextPairOptions& options) {
  return TableReader(file, options).read();
}

}  // namespace lockstep::detail
