#pragma once

#include <sstream>
#include <string>

#include <lockstep/kernels/error.h>

namespace lockstep::detail {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// Throws an `Error` made of `parts`. Messages start with the name of what the user called.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

}  // namespace lockstep::detail
