#include <lockstep/dist/control/calls.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

constexpr size_t kFieldsPerCall = 3;

/// Extends `last` by `next`, and returns whether it could.
bool absorb(Call& last, const Call& next, const Merge& merge) {
  if (last.action != next.action) return false;
  if (std::optional<std::string> merged =
          merge ? merge(last.answer.payload, next.answer.payload) : std::nullopt) {
    last.answer.payload = std::move(*merged);
  } else if (last.answer.payload != next.answer.payload) {
    return false;
  }
  last.answer.count += next.answer.count;
  return true;
}

}  // namespace

void append(Calls& calls, Calls following, const Merge& merge) {
  for (Call& call : following) {
    // `merge` knows only the payloads of this rank's own action, which is the first.
    const bool is_own_action = call.action == calls.front().action;
    if (!absorb(calls.back(), call, is_own_action ? merge : Merge())) calls.push_back(std::move(call));
  }
}

Message encode(Message::Kind kind, const Calls& calls) {
  Message message{kind};
  size_t size = 0;
  for (const auto& [action, answer] : calls) {
    message.fields.insert(message.fields.end(), {std::to_string(answer.count), action, answer.payload});
    size += action.size() + answer.payload.size();
  }
  if (size > Link::kRankLimit / 2) fail("the ranks' calls differ, and take ", size, " bytes to describe");
  return message;
}

Calls decode(Message message, int first_rank) {
  Calls calls;
  for (size_t at = 0; at + kFieldsPerCall <= message.fields.size(); at += kFieldsPerCall) {
    const auto count = static_cast<int>(message.number(at));
    calls.push_back(
        {std::move(message.fields[at + 1]), {first_rank, count, std::move(message.fields[at + 2])}});
    first_rank += count;
  }
  if (calls.empty()) fail("a message describes no call; run the same program on all ranks");
  return calls;
}

}  // namespace lockstep::detail
