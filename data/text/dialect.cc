#include <algorithm>
#include <utility>

#include <lockstep/data/text/dialect.h>

namespace lockstep::detail {
namespace {

constexpr size_t kSampleRows = 1000;

bool has(const Cell& cell, std::string_view part) { return cell.raw.find(part) != std::string_view::npos; }

/// How well a separator explains the first rows.
struct Fit {
  /// Rows that it cuts into a pair.
  int64_t pairs = 0;
  /// Rows that it cuts at all.
  int64_t cut = 0;
  int64_t first_line = 0;
  bool header = false;
  bool bare_tab = false;
};

Fit fit_of(std::string_view text, Dialect dialect, const data::TextPairOptions& options) {
  Fit fit;
  RowReader reader(text, dialect);
  Row row;
  for (size_t i = 0; i < kSampleRows && reader.next(row); ++i) {
    const int64_t filled = row.broken_quote ? 0 : row.filled();
    if (filled == 2 && fit.pairs++ == 0) fit.first_line = row.line;
    fit.cut += filled >= 2 ? 1 : 0;
    // A title such as "English, German" is not the header of a file with other separators.
    if (i <= kMaxTitleRows && filled >= 2) {
      const std::optional<PairColumns> columns = find_pair_columns(cell_texts(row), options);
      fit.header |= columns && columns->certain;
    }
    fit.bare_tab |= std::ranges::any_of(row.cells, [](const Cell& c) { return !c.quoted && has(c, "\t"); });
  }
  return fit;
}

char find_separator(const TextFile& file, const data::TextPairOptions& options) {
  const Fit comma = fit_of(file.text(), {','}, options);
  const Fit semicolon = fit_of(file.text(), {';'}, options);
  const Fit plain_tab = fit_of(file.text(), {'\t', false}, options);
  const Fit quoted_tab = fit_of(file.text(), {'\t'}, options);
  if (plain_tab.header || quoted_tab.header) return '\t';
  if (comma.header != semicolon.header) return comma.header ? ',' : ';';

  // Sentences often have commas and seldom semicolons, so rows that a comma merely cuts count for less.
  const bool semicolons =
      semicolon.pairs > comma.pairs || (semicolon.cut > comma.pairs && semicolon.cut >= comma.cut);
  const Fit& best = semicolons ? semicolon : comma;
  const int64_t tabbed = std::max(plain_tab.cut, quoted_tab.cut);
  const bool named_tsv = lowercase(file.path().extension().string()) == ".tsv";
  if (tabbed > 0 && (best.bare_tab || best.cut == 0) && (named_tsv || 2 * tabbed >= best.cut)) return '\t';
  if (!semicolons && comma.pairs > 0 && comma.pairs == semicolon.pairs && comma.cut == semicolon.cut) {
    file.refuse_line(comma.first_line,
                     "the separator could be the comma or the semicolon; add a header such as "
                     "'source;target'");
  }
  return semicolons ? ';' : best.cut > 0 ? ',' : '\t';
}

/// Rows that have less than a pair, or not as many cells as the row before.
int64_t count_misfits(std::string_view text, Dialect dialect) {
  int64_t misfits = 0;
  int64_t width = 0;
  RowReader reader(text, dialect);
  for (Row row; reader.next(row);) {
    const int64_t filled = row.filled();
    misfits += filled < 2 || (width >= 2 && filled != width) ? 1 : 0;
    width = filled;
  }
  return misfits;
}

/// Corpora are plain TSV, where a quote belongs to the sentence. Spreadsheets, pandas and R quote as in CSV,
/// and each by a rule: so quotes are markup only if one of those rules explains them.
bool tsv_is_quoted(std::string_view text) {
  if (text.find('"') == std::string_view::npos) return false;
  int64_t escaped = 0;
  int64_t literal = 0;
  bool spans = false;
  bool all_quoted = true;
  bool quoted_for_commas = true;
  RowReader reader(text, {'\t'});
  bool first = true;
  for (Row row; reader.next(row);) {
    // Titles and headers are often written apart from the rest.
    const bool counts =
        row.filled() >= 2 && !(std::exchange(first, false) && find_pair_columns(cell_texts(row), {}));
    for (const Cell& cell : row.cells) {
      if (cell.empty()) continue;
      // Two stray quotes that enclose whole rows.
      if (cell.quoted && has(cell, "\t") && has(cell, "\n")) return false;
      spans |= cell.quoted && (has(cell, "\t") || has(cell, "\n"));
      (cell.quoted ? escaped : literal) += has(cell, "\"") ? 1 : 0;
      if (!counts) continue;
      all_quoted &= cell.quoted || cell.raw.find_first_not_of("0123456789.-") == std::string_view::npos;
      quoted_for_commas &= cell.quoted == has(cell, ",");
    }
  }
  if (spans) return count_misfits(text, {'\t'}) < count_misfits(text, {'\t', false});
  if (escaped > 0) return escaped >= literal;
  return literal == 0 && (all_quoted || quoted_for_commas);
}

}  // namespace

Table sniff_table(const TextFile& file, const data::TextPairOptions& options) {
  Table table = {file.text(), {}};
  std::string_view first = table.text.substr(0, table.text.find('\n'));
  const size_t first_size = first.size();
  if (first.starts_with('"') && first.size() >= 7 && first[6] == '"') first = first.substr(1, 5);
  if (first.size() >= 5 && lowercase(first.substr(0, 4)) == "sep=" &&
      first.find_first_not_of(first[4], 4) == std::string_view::npos) {
    table.dialect.separator = first[4];
    table.text.remove_prefix(first_size);
  } else {
    table.dialect.separator = find_separator(file, options);
  }
  table.dialect.quoting = table.dialect.separator != '\t' || tsv_is_quoted(table.text);
  return table;
}

std::vector<std::string> cell_texts(const Row& row) {
  std::vector<std::string> texts(row.cells.size());
  std::ranges::transform(row.cells, texts.begin(), &Cell::text);
  while (!texts.empty() && texts.back().empty()) texts.pop_back();
  return texts;
}

}  // namespace lockstep::detail
