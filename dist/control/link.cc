#include <cerrno>
#include <charconv>
#include <cstring>
#include <string_view>

#include <lockstep/dist/control/link.h>

namespace lockstep::detail {
namespace {

constexpr size_t kWord = sizeof(uint32_t);
constexpr size_t kHeader = 2 * kWord;

void append_word(std::string& bytes, size_t value) {
  const auto word = static_cast<uint32_t>(value);
  bytes.append(reinterpret_cast<const char*>(&word), kWord);
}

uint32_t word_at(std::string_view bytes, size_t offset) {
  uint32_t word = 0;
  std::memcpy(&word, &bytes[offset], kWord);
  return word;
}

std::optional<Message> parse(std::string_view bytes) {
  Message message{static_cast<Message::Kind>(word_at(bytes, 0))};
  bytes.remove_prefix(kHeader);
  while (!bytes.empty()) {
    if (bytes.size() < kWord || word_at(bytes, 0) > bytes.size() - kWord) return {};
    message.fields.emplace_back(bytes.substr(kWord, word_at(bytes, 0)));
    bytes.remove_prefix(kWord + message.fields.back().size());
  }
  return message;
}

}  // namespace

int64_t Message::number(size_t field) const {
  const std::string digits = text(field);
  int64_t value = -1;
  std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return value;
}

size_t Message::size() const {
  size_t bytes = kHeader;
  for (const std::string& field : fields) bytes += kWord + field.size();
  return bytes;
}

pollfd Link::interest() const {
  return {socket_.get(), static_cast<short>(is_flushed() ? POLLIN : POLLIN | POLLOUT), 0};
}

void Link::send(const Message& message) {
  if (!is_open()) return;
  const size_t length = message.size() - kHeader;
  outgoing_.reserve(outgoing_.size() + kHeader + length);
  append_word(outgoing_, static_cast<uint32_t>(message.kind));
  append_word(outgoing_, length);
  for (const std::string& field : message.fields) {
    append_word(outgoing_, field.size());
    outgoing_ += field;
  }
  flush();
}

void Link::flush() {
  while (is_open() && sent_ < outgoing_.size()) {
    const ssize_t count = ::send(socket_.get(), &outgoing_[sent_], outgoing_.size() - sent_, MSG_NOSIGNAL);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    // The link stays open, because the other side's last messages may not have been read yet.
    if (count < 0) break;
    sent_ += count;
  }
  outgoing_.clear();
  sent_ = 0;
}

bool Link::read_up_to(size_t size) {
  if (incoming_.size() < size) incoming_.resize(size);
  while (is_open() && received_ < size) {
    const ssize_t count = recv(socket_.get(), &incoming_[received_], size - received_, 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (count > 0) {
      received_ += count;
    } else {
      *this = {};
    }
  }
  return is_open();
}

std::optional<Message> Link::receive() {
  if (!read_up_to(kHeader)) return {};
  const auto kind = static_cast<Message::Kind>(word_at(incoming_, 0));
  const size_t length = word_at(incoming_, kWord);
  std::optional<Message> message;
  if (kind >= Message::Kind::Hello && kind <= Message::Kind::Release && length <= limit_) {
    if (!read_up_to(kHeader + length)) return {};
    message = parse(incoming_);
    incoming_.clear();
    received_ = 0;
  }
  if (!message) *this = {};
  return message;
}

std::optional<Message> Link::await(Deadline deadline) {
  while (true) {
    flush();
    if (std::optional<Message> message = receive()) return message;
    pollfd events = interest();
    if (!is_open() || !wait_for_events({&events, 1}, deadline)) return {};
  }
}

}  // namespace lockstep::detail
