#pragma once

#include <sstream>

#include <lockstep/lockstep.h>

namespace samples {

template <class... Parts>
std::string joined(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// Throws an `Error` made of the parts.
template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw lockstep::Error(joined(parts...));
}

}  // namespace samples
