// Reads event files by the formats' definitions, sharing no code with the writer.
#pragma once

#include <cstring>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace lockstep::test {

template <class T>
T from_bytes(const std::string& bytes) {
  T value{};
  if (bytes.size() != sizeof value) throw std::runtime_error("a field has the wrong size");
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

/// A protocol buffer message, or the bytes of any other field. A varint is widened to 8 bytes.
struct Field {
  std::string bytes;

  std::vector<Field> all(uint64_t number) const {
    std::vector<Field> found;
    size_t at = 0;
    const auto varint = [&] {
      uint64_t value = 0;
      for (int shift = 0;; shift += 7) {
        const auto byte = static_cast<uint8_t>(bytes.at(at++));
        value |= uint64_t{byte & 127U} << shift;
        if (byte < 128) return value;
      }
    };
    while (at < bytes.size()) {
      const uint64_t key = varint();
      Field field;
      if (key % 8 == 0) {
        const uint64_t value = varint();
        field.bytes.assign(reinterpret_cast<const char*>(&value), sizeof value);
      } else {
        const size_t size = key % 8 == 2 ? varint() : key % 8 == 1 ? 8 : 4;
        field.bytes = bytes.substr(at, size);
        at += size;
      }
      if (key / 8 == number) found.push_back(field);
    }
    return found;
  }
  Field operator[](uint64_t number) const { return all(number).at(0); }
  template <class T>
  T as() const {
    return from_bytes<T>(bytes);
  }
};

inline uint32_t crc32c(const std::string& bytes) {
  uint32_t crc = 0xffffffff;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc / 2 ^ crc % 2 * 0x82f63b78;
  }
  return ~crc;
}

/// Throws unless `file` is nothing but whole records with the right checksums.
inline std::vector<Field> read_events(const std::string& file) {
  const auto checked = [&](size_t at, size_t size) {
    std::string bytes = file.substr(at, size);
    const uint32_t crc = crc32c(bytes);
    if (from_bytes<uint32_t>(file.substr(at + size, 4)) != (crc >> 15 | crc << 17) + 0xa282ead8)
      throw std::runtime_error("a record has the wrong checksum");
    return bytes;
  };
  std::vector<Field> events;
  for (size_t at = 0; at < file.size(); at += 16 + events.back().bytes.size())
    events.push_back({checked(at + 12, from_bytes<uint64_t>(checked(at, 8)))});
  return events;
}

}  // namespace lockstep::test
