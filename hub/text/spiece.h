#pragma once

#include <lockstep/hub/folder/json_file.h>

namespace lockstep::detail {

/// The tokenizer.json that `transformers` makes of a T5's spiece.model, with `extra_ids` sentinels. It lacks
/// the stages that the class `T5Tokenizer` brings.
Json describe_spiece_model(std::string_view bytes, int64_t extra_ids);

inline std::string sentinel(int64_t number) { return concat("<extra_id_", number, '>'); }

}  // namespace lockstep::detail
