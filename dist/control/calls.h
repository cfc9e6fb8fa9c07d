#pragma once

// The collective calls that a range of ranks has made, as they travel through the tree of topology.h.
// Neighbours with the same call share one entry, so while all agree there is one, however many ranks it
// covers.

#include <lockstep/core/autograd/answer.h>
#include <lockstep/dist/control/link.h>

namespace lockstep::detail {

struct Call {
  std::string action;  ///< in words, which all ranks must share
  Answer answer;
};

using Calls = std::vector<Call>;

/// Adds the calls of the ranks that follow those in `calls`. `merge` may be empty.
void append(Calls& calls, Calls following, const Merge& merge);

Message encode(Message::Kind kind, const Calls& calls);
/// `first_rank` is not on the wire, since the receiver knows it.
Calls decode(Message message, int first_rank);

}  // namespace lockstep::detail
