#pragma once

#include <cstdint>
#include <optional>

#include <lockstep/dist/control/socket.h>

namespace lockstep::detail {

/// On the wire: the kind, the length of the rest, and each field after its own length, all in 32 bits.
struct Message {
  /// The first value stands for this version of the protocol. The comments list the fields.
  enum class Kind : uint32_t {
    Hello = 0x4c4b5400,  ///< token, rank, world size, the sender's port, and a word if it has come before
    Welcome,             ///< the token was right
    Refusal,             ///< why
    Addresses,           ///< a host and a port for each of the receiver's peers
    Calls,               ///< of the sender's subtree, as in calls.h
    Outcome,             ///< the calls of all ranks
    Note,                ///< a text for this peer alone
    Progress,            ///< rows of a `ProgressTable`
    Failure,             ///< what broke the group, the rank at fault, and how many outcomes some rank has had
    Goodbye,             ///< calls made, transfers finished
    Release,             ///< answers `Goodbye`: the sender has finished as many transfers
  };

  Kind kind;
  std::vector<std::string> fields = {};

  /// Empty if there is no such field.
  std::string text(size_t field) const { return field < fields.size() ? fields[field] : ""; }
  /// -1 if the field is no number.
  int64_t number(size_t field) const;
  /// Its bytes on the wire.
  size_t size() const;
};

/// A connection that carries messages. Nothing blocks: the owner polls `interest()`.
class Link {
 public:
  /// The longest message from someone who has not shown the token, and from a rank.
  static constexpr size_t kUntrustedLimit = 1 << 10;
  static constexpr size_t kRankLimit = size_t{2} << 30;

  Link() = default;
  explicit Link(FileDescriptor socket) : socket_(std::move(socket)) {}

  /// False once the other side has closed, or sent something that is no message or too long.
  bool is_open() const { return static_cast<bool>(socket_); }
  const FileDescriptor& socket() const { return socket_; }
  pollfd interest() const;
  /// Raises the limit to `kRankLimit`.
  void trust() { limit_ = kRankLimit; }

  /// Keeps what the socket does not take at once for `flush`.
  void send(const Message& message);
  void flush();
  bool is_flushed() const { return outgoing_.empty(); }
  /// The next message, if all of it has come.
  std::optional<Message> receive();
  /// Sends and waits. Empty at the deadline, or if the link closes.
  std::optional<Message> await(Deadline deadline);

 private:
  bool read_up_to(size_t size);

  FileDescriptor socket_;
  size_t limit_ = kUntrustedLimit;
  std::string incoming_;
  size_t received_ = 0;
  std::string outgoing_;
  size_t sent_ = 0;
};

}  // namespace lockstep::detail
