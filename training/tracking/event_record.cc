#include <array>
#include <bit>

#include <lockstep/training/tracking/event_record.h>

namespace lockstep::detail {
namespace {

enum class Wire { Varint = 0, Fixed64 = 1, Delimited = 2, Fixed32 = 5 };

uint64_t key(int field, Wire wire) { return static_cast<uint64_t>(field) << 3 | static_cast<uint64_t>(wire); }

template <class Unsigned>
std::string little_endian(Unsigned value) {
  std::string bytes;
  for (size_t i = 0; i < sizeof value; ++i) bytes += static_cast<char>(value >> 8 * i);
  return bytes;
}

constexpr auto kCrcTable = [] {
  constexpr uint32_t kCastagnoli = 0x82f63b78;
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ ((crc & 1) != 0 ? kCastagnoli : 0);
    table[byte] = crc;
  }
  return table;
}();

uint32_t masked_crc(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) crc = kCrcTable[(crc ^ static_cast<uint8_t>(byte)) & 0xff] ^ crc >> 8;
  return std::rotr(~crc, 15) + 0xa282ead8U;
}

}  // namespace

void Protobuf::varint(uint64_t value) {
  for (; value >= 0x80; value >>= 7) encoded_ += static_cast<char>(value | 0x80);
  encoded_ += static_cast<char>(value);
}

Protobuf& Protobuf::integer(int field, int64_t value) {
  varint(key(field, Wire::Varint));
  varint(static_cast<uint64_t>(value));
  return *this;
}

Protobuf& Protobuf::real(int field, float value) {
  varint(key(field, Wire::Fixed32));
  encoded_ += little_endian(std::bit_cast<uint32_t>(value));
  return *this;
}

Protobuf& Protobuf::real(int field, double value) {
  varint(key(field, Wire::Fixed64));
  encoded_ += little_endian(std::bit_cast<uint64_t>(value));
  return *this;
}

Protobuf& Protobuf::bytes(int field, std::string_view value) {
  varint(key(field, Wire::Delimited));
  varint(value.size());
  encoded_ += value;
  return *this;
}

std::string frame_record(std::string_view payload) {
  std::string record = little_endian(uint64_t{payload.size()});
  record += little_endian(masked_crc(record));
  record += payload;
  return record + little_endian(masked_crc(payload));
}

}  // namespace lockstep::detail
