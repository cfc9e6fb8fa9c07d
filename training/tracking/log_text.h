#pragma once

#include <string>
#include <string_view>

#include <lockstep/training/tracker.h>

namespace lockstep::detail {

/// `bytes`, with each byte that is not part of a UTF-8 character spelt out, as in `\xff`.
std::string valid_utf8(std::string_view bytes);

std::string json_string(std::string_view bytes);
/// JSON has no NaN or infinity, so those become the strings "NaN", "Infinity" and "-Infinity".
std::string json_number(double value);
std::string json_object(const training::Config& config);

}  // namespace lockstep::detail
