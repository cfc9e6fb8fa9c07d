#pragma once

#include <lockstep/data/text/text_file.h>
#include <lockstep/data/text_pairs.h>

namespace lockstep::detail {

/// Whether to read `text` as JSON records and not as a table.
bool looks_like_json(std::string_view text);
std::vector<data::TextPair> read_json_pairs(const TextFile& file, const data::TextPairOptions& options);

}  // namespace lockstep::detail
