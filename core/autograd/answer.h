#pragma once

// Before a collective call the ranks agree on it, and each may add a payload, such as a status or a file's
// name. In a job of a thousand ranks nearly all payloads are equal, so they travel and arrive as runs.

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::detail {

/// The payload of `count` neighbouring ranks, from `rank` on.
struct Answer {
  int rank = 0;
  int count = 1;
  std::string payload = {};
};

/// Of all ranks, in their order. With payloads "a", "b" and "b" they are {0, 1, "a"} and {1, 2, "b"}.
using Answers = std::vector<Answer>;

/// For payloads that may differ when nothing is wrong: makes one of two neighbours', so that the messages
/// stay small. Returning `nullopt` keeps the two apart. It runs on any thread, and in an order that depends
/// only on the world size.
using Merge = std::function<std::optional<std::string>(const std::string& lower, const std::string& higher)>;

/// For a struct of numbers, without padding.
template <class T>
std::string to_payload(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class T>
T from_payload(const std::string& payload) {
  T value{};
  payload.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

inline const std::string& payload_of(const Answers& answers, int rank) {
  auto answer = answers.begin();
  while (rank >= answer->rank + answer->count) ++answer;
  return answer->payload;
}

}  // namespace lockstep::detail
