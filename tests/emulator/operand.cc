#include "emulator/operand.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "emulator/counting.h"

namespace emulator {
namespace {

constexpr int kHalfDroppedBits = 13;
constexpr int kBfloat16DroppedBits = 16;
constexpr uint16_t kNan16 = 0x7FFF;
constexpr uint16_t kHalfSign = 0x8000;
constexpr uint16_t kHalfInfinity = 0x7C00;
constexpr uint16_t kHalfSmallestNormal = 0x0400;
constexpr uint32_t kHalfExponentShift = (127 - 15) << 10;

// Rounds to nearest even, and returns the bits that remain.
uint32_t drop_bits(float value, int dropped) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

uint16_t encode_half(float value) {
  if (std::isnan(value)) return kNan16;
  const uint16_t sign = std::signbit(value) ? kHalfSign : 0;
  const float magnitude = std::abs(value);
  if (magnitude >= 65520.0F) return sign | kHalfInfinity;
  if (magnitude < 0x1p-14F) return sign | static_cast<uint16_t>(std::lrint(magnitude * 0x1p24F));
  return sign | static_cast<uint16_t>(drop_bits(magnitude, kHalfDroppedBits) - kHalfExponentShift);
}

float decode_half(uint16_t bits) {
  const uint32_t rest = bits & ~uint32_t{kHalfSign};
  if (rest > kHalfInfinity) return std::numeric_limits<float>::quiet_NaN();
  float magnitude = std::bit_cast<float>((rest + kHalfExponentShift) << kHalfDroppedBits);
  if (rest == kHalfInfinity) magnitude = std::numeric_limits<float>::infinity();
  if (rest < kHalfSmallestNormal) magnitude = static_cast<float>(rest) * 0x1p-24F;
  return (bits & kHalfSign) != 0 ? -magnitude : magnitude;
}

uint16_t encode_bfloat16(float value) {
  return std::isnan(value) ? kNan16 : static_cast<uint16_t>(drop_bits(value, kBfloat16DroppedBits));
}

template <class T>
T load_as(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
void store_as(std::byte* address, T value) {
  std::memcpy(address, &value, sizeof(T));
}

}  // namespace

double load(Element element, const std::byte* address) {
  switch (element) {
    case Element::kHalf:
      return decode_half(load_as<uint16_t>(address));
    case Element::kBfloat16:
      return std::bit_cast<float>(uint32_t{load_as<uint16_t>(address)} << kBfloat16DroppedBits);
    case Element::kFloat:
      return load_as<float>(address);
    case Element::kDouble:
      break;
  }
  return load_as<double>(address);
}

void store(Element element, std::byte* address, double value) {
  switch (element) {
    case Element::kHalf:
      return store_as(address, encode_half(static_cast<float>(value)));
    case Element::kBfloat16:
      return store_as(address, encode_bfloat16(static_cast<float>(value)));
    case Element::kFloat:
      return store_as(address, static_cast<float>(value));
    case Element::kDouble:
      return store_as(address, value);
  }
}

size_t size_of(Element element) {
  if (element == Element::kDouble) return sizeof(double);
  return element == Element::kFloat ? sizeof(float) : sizeof(uint16_t);
}

int64_t Layout::count() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }

size_t Layout::span_bytes() const {
  size_t last = 0;
  for (size_t dim = 0; dim < sizes.size(); ++dim) last += static_cast<size_t>(sizes[dim] - 1) * strides[dim];
  return (last + 1) * size_of(element);
}

bool Layout::may_overlap() const {
  std::array<size_t, 4> dims{0, 1, 2, 3};
  std::ranges::sort(dims, {}, [&](size_t dim) { return strides[dim]; });
  int64_t covered = 1;
  for (const size_t dim : dims) {
    if (sizes[dim] > 1 && strides[dim] < covered) return true;
    covered += (sizes[dim] - 1) * strides[dim];
  }
  return false;
}

template <class Visit>
void Operand::for_each_element(Visit visit) const {
  const auto& [element, sizes, strides] = layout_;
  const auto bytes = static_cast<int64_t>(size_of(element));
  size_t index = 0;
  for (int64_t i = 0; i < sizes[0]; ++i) {
    for (int64_t j = 0; j < sizes[1]; ++j) {
      for (int64_t k = 0; k < sizes[2]; ++k) {
        std::byte* row = data_ + (i * strides[0] + j * strides[1] + k * strides[2]) * bytes;
        for (int64_t l = 0; l < sizes[3]; ++l) visit(index++, row + l * strides[3] * bytes);
      }
    }
  }
}

std::vector<double> Operand::read() const {
  std::vector<double> values(layout_.count());
  const bool tracked = !allocation_->written.empty();
  for_each_element([&](size_t index, const std::byte* address) {
    if (tracked && !allocation_->is_written(address, size_of(layout_.element))) {
      fail(concat("uninitialised memory: ", name_, " includes ", describe_address(address)));
    }
    values[index] = load(layout_.element, address);
  });
  return values;
}

void Operand::write(const std::vector<double>& values) const {
  const bool tracked = !allocation_->written.empty();
  for_each_element([&](size_t index, std::byte* address) {
    store(layout_.element, address, values[index]);
    if (tracked) allocation_->set_written(address, size_of(layout_.element), true);
  });
}

size_t Operand::bytes() const {
  size_t bytes = size_of(layout_.element);
  for (size_t dim = 0; dim < layout_.sizes.size(); ++dim) {
    if (layout_.strides[dim] != 0) bytes *= layout_.sizes[dim];
  }
  return bytes;
}

void Workspace::clobber() const {
  if (size == 0) return;
  std::memset(data, kPoison, size);
  allocation->set_written(data, size, false);
}

bool is_aligned(const void* address, size_t alignment) {
  return reinterpret_cast<uintptr_t>(address) % alignment == 0;
}

double round_to_tf32(double value) {
  if (std::isnan(value)) return value;
  return std::bit_cast<float>(drop_bits(static_cast<float>(value), kHalfDroppedBits) << kHalfDroppedBits);
}

double round_to_half(double value) { return decode_half(encode_half(static_cast<float>(value))); }

}  // namespace emulator
