#pragma once

#include <string>
#include <string_view>

#include <lockstep/training/tracker.h>

namespace lockstep::detail {

/// `bytes`, with each byte that is not part of a UTF-8 character spelt out, as in `\xff`.
std::string valid_utf8(std::string_view bytes);

/// False for the bytes that continue a UTF-8 character.
inline bool starts_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) != 0x80U; }
/// The columns that UTF-8 text takes on a terminal, counting one for each character.
int count_columns(std::string_view text);

/// In quotes, and as valid UTF-8.
std::string json_string(const std::string& bytes);
/// JSON has no NaN or infinity, so those become the strings "NaN", "Infinity" and "-Infinity".
std::string json_object(const training::Config& config);

}  // namespace lockstep::detail
