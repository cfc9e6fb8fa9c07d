#include <lockstep/hub/text/stages.h>
#include <lockstep/hub/text/unicode.h>

namespace lockstep::detail {

std::string type_of(const Json& description) {
  if (description.is_null()) return "";
  const Json& type = member(description, "type");
  if (!type.is_string() || type == "") fail("the component ", shown(description), " has no type");
  return type;
}

void refuse_stage(const char* kind, const Json& description) {
  fail("the ", kind, " ", shown(member(description, "type")), " is not supported");
}

Pattern pattern_of(const Json& description) {
  const Json& pattern = description.at("pattern");
  return pattern.contains("Regex") ? Pattern::regex(pattern.at("Regex"))
                                   : Pattern::literal(pattern.at("String"));
}

std::string prepend_scheme_of(const Json& description) {
  if (!member_or(description, "add_prefix_space", true)) return "never";
  std::string scheme = member_or<std::string>(description, "prepend_scheme", "always");
  if (scheme != "always" && scheme != "first" && scheme != "never")
    fail("the prepend_scheme ", shown(scheme), " is not supported");
  return scheme;
}

const std::array<std::string, 256>& byte_characters() {
  static const auto characters = [] {
    std::array<std::string, 256> all;
    // A byte that Latin-1 prints stands for itself, and the others get the characters from 256 on.
    for (int32_t byte = 0, spare = 256; byte < 256; ++byte) {
      const bool prints = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      append_character(all[byte], prints ? byte : spare++);
    }
    return all;
  }();
  return characters;
}

}  // namespace lockstep::detail
