#pragma once

#include <lockstep/data/text/text_file.h>
#include <lockstep/data/text_pairs.h>

namespace lockstep::detail {

/// For TSV and CSV.
std::vector<data::TextPair> read_table_pairs(const TextFile& file, const data::TextPairOptions& options);

}  // namespace lockstep::detail
