#include <utility>

#include <lockstep/dist/control/listener.h>

namespace lockstep::detail {
namespace {

/// Connections that may be waiting to say hello. Only rank 0 is called by more ranks than that, and those
/// call again if they lose their place.
constexpr size_t kMostUntrusted = 64;

/// Takes the same time wherever they differ.
bool same_secret(const std::string& a, const std::string& b) {
  if (a.size() != b.size()) return false;
  int difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference |= a[i] ^ b[i];
  return difference == 0;
}

}  // namespace

std::vector<Arrival> Listener::admit(Deadline deadline) {
  std::vector<pollfd> interests{{socket_.get(), POLLIN, 0}};
  for (const Link& link : waiting_) interests.push_back(link.interest());
  wait_for_events(interests, deadline);
  if (FileDescriptor socket = accept_from(socket_)) {
    if (waiting_.size() >= kMostUntrusted) waiting_.pop_front();
    waiting_.emplace_back(std::move(socket));
  }

  std::vector<Arrival> arrivals;
  for (Link& link : waiting_) {
    std::optional<Message> message = link.receive();
    if (!message) continue;
    Link sender = std::exchange(link, {});
    if (message->kind != Message::Kind::Hello) continue;
    if (same_secret(message->text(0), token_)) {
      sender.trust();
      arrivals.push_back({std::move(sender), std::move(*message)});
    } else {
      sender.send({Message::Kind::Refusal, {"its token differs"}});
    }
  }
  std::erase_if(waiting_, [](const Link& link) { return !link.is_open(); });
  return arrivals;
}

}  // namespace lockstep::detail
