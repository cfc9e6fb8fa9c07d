#pragma once

#include <new>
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

/// The message of the exception that is being handled. Call it only inside a `catch`.
inline std::string current_error_text() {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

/// Returns `work()`. If the host's memory runs out in it, the error says in what, unlike a `std::bad_alloc`.
template <class Work>
auto naming_out_of_memory(const std::string& during, const Work& work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    throw OutOfMemoryError(during +
                           ": the host is out of memory; use a smaller input, or raise the memory limit");
  }
}

}  // namespace lockstep::detail
