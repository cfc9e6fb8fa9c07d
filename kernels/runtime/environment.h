#pragma once

// All inline, because lockstep-run uses it and does not link the library.

#include <cstdlib>
#include <optional>
#include <string>

namespace lockstep::detail {

/// Nothing if the variable is unset or empty, or if `name` is null.
inline std::optional<std::string> environment_variable(const char* name) {
  const char* value = name != nullptr ? std::getenv(name) : nullptr;
  if (value == nullptr || *value == '\0') return {};
  return value;
}

/// A switch such as LOCKSTEP_NO_MEMORY_CACHE is on if it is exactly "1".
inline bool is_switched_on(const char* name) { return environment_variable(name) == "1"; }

}  // namespace lockstep::detail
