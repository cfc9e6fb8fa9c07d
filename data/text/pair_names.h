#pragma once

#include <optional>

#include <lockstep/data/text_pairs.h>

namespace lockstep::detail {

/// Where source and target are among the names of columns or keys.
struct PairColumns {
  size_t source = 0;
  size_t target = 1;
  /// They are called source and target, or what the caller asked for.
  bool certain = false;
  /// The names, such as two languages, give no direction, so the first was taken for the source.
  bool by_order = false;
};

/// Nothing, unless the names single out two columns.
std::optional<PairColumns> find_pair_columns(const std::vector<std::string>& names,
                                             const data::TextPairOptions& options);

/// Whether a row in which `find_pair_columns` finds nothing might still be a header.
bool resembles_header(const std::vector<std::string>& names);

bool names_english(const std::string& name);

}  // namespace lockstep::detail
