#pragma once

#include <lockstep/data/text/pair_names.h>
#include <lockstep/data/text/rows.h>
#include <lockstep/data/text/text_file.h>

namespace lockstep::detail {

/// How many rows may come before a header.
inline constexpr size_t kMaxTitleRows = 20;

struct Table {
  /// The file's text, with Excel's `sep=` line left blank.
  std::string_view text;
  Dialect dialect;
};

/// Finds out how a file of pairs separates and quotes its cells.
Table sniff_table(const TextFile& file, const data::TextPairOptions& options);

std::vector<std::string> cell_texts(const Row& row);

}  // namespace lockstep::detail
