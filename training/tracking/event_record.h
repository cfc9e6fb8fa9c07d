#pragma once

// The two encodings of an event file: protocol buffers inside TFRecord frames.

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// A protocol buffer message. Each method appends the field of that number.
class Protobuf {
 public:
  /// Also for a bool or an enum.
  Protobuf& integer(int field, int64_t value);
  Protobuf& real(int field, float value);
  Protobuf& real(int field, double value);
  Protobuf& bytes(int field, std::string_view value);
  Protobuf& message(int field, const Protobuf& value) { return bytes(field, value.encoded_); }

  const std::string& encoded() const { return encoded_; }

 private:
  void varint(uint64_t value);

  std::string encoded_;
};

/// `payload` with its length before it, and a masked CRC-32C after each of the two.
std::string frame_record(std::string_view payload);

}  // namespace lockstep::detail
