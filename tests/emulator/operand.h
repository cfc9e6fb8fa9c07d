// The strided arrays that the stand-ins for cuBLASLt and cuDNN read and write.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "emulator/memory.h"

namespace emulator {

enum class Element { kHalf, kBfloat16, kFloat, kDouble };

size_t size_of(Element element);
double load(Element element, const std::byte* address);
void store(Element element, std::byte* address, double value);

struct Layout {
  Element element = Element::kFloat;
  std::array<int64_t, 4> sizes{1, 1, 1, 1};
  std::array<int64_t, 4> strides{};

  int64_t count() const;
  /// From the first element to the end of the last.
  size_t span_bytes() const;
  /// Whether two indices may name the same element.
  bool may_overlap() const;
};

/// A layout over device memory. Its values are exchanged as packed, row-major doubles.
class Operand {
 public:
  /// Refuses with `status` unless all of it lies in one allocation of `device`.
  template <class Status>
  Operand(const char* name, const void* data, const Layout& layout, int device, Status status)
      : name_(name), layout_(layout) {
    allocation_ = &require_device_memory(data, layout.span_bytes(), device, status, name);
    data_ = allocation_->begin + allocation_->offset_of(data);
  }

  /// In a checked build, an element that was never written ends the process.
  std::vector<double> read() const;
  void write(const std::vector<double>& values) const;
  /// Of its distinct elements.
  size_t bytes() const;

 private:
  template <class Visit>
  void for_each_element(Visit visit) const;

  const char* name_;
  Layout layout_;
  Allocation* allocation_;
  std::byte* data_;
};

/// Scratch memory that a library call leaves full of garbage, which shows if anything else lives there.
struct Workspace {
  Allocation* allocation = nullptr;
  void* data = nullptr;
  size_t size = 0;

  void clobber() const;
};

bool is_aligned(const void* address, size_t alignment);

/// What tensor cores make of fp32 inputs: ten bits of mantissa.
double round_to_tf32(double value);
double round_to_half(double value);

}  // namespace emulator
