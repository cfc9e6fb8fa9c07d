#pragma once

#include <algorithm>
#include <bit>

#include <lockstep/kernels/device.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/math/walk.h>
#include <lockstep/kernels/runtime/fault.h>

namespace lockstep::kernels {

/// The dimension that indices select along.
struct IndexedDim {
  int64_t size = 0;
  int64_t stride = 0;
  const char* op = nullptr;
  Fault* fault = nullptr;

  LOCKSTEP_KERNEL_CODE bool admits(int64_t index) const {
    if (index >= 0 && index < size) return true;
    fault->report(op, index, size);
    return false;
  }
};

/// Item i is element i of a contiguous output. A bad index gives zero.
struct Gather {
  void* out = nullptr;
  const void* source = nullptr;
  const int64_t* indices = nullptr;
  int element_bytes = 0;
  IndexedDim dim = {};
  Walk<2> walk = {};  ///< the indices, then the source with a zero stride along `dim`

  LOCKSTEP_KERNEL_CODE void operator()(int64_t i) const {
    int64_t offsets[2];
    walk.locate(i, offsets);
    const int64_t index = indices[offsets[0]];
    const int64_t from = dim.admits(index) ? offsets[1] + index * dim.stride : -1;
    if (element_bytes == 4) return copy<uint32_t>(i, from);
    if (element_bytes == 2) return copy<uint16_t>(i, from);
    return element_bytes == 8 ? copy<uint64_t>(i, from) : copy<uint8_t>(i, from);
  }

  template <class Word>
  LOCKSTEP_KERNEL_CODE void copy(int64_t to, int64_t from) const {
    static_cast<Word*>(out)[to] = from < 0 ? Word{0} : static_cast<const Word*>(source)[from];
  }
};

/// The transpose of `Gather`. An item owns one line of the output along `dim` (or every `parts`-th
/// element of it) and adds to it in order, so the sum is deterministic and needs no atomics.
struct ScatterAdd {
  void* out = nullptr;  ///< in the source's compute type
  const void* source = nullptr;
  DType source_dtype = DType::F32;
  const int64_t* indices = nullptr;
  IndexedDim dim = {};
  int64_t length = 0;  ///< of the source and the indices along `dim`
  int64_t index_stride = 0;
  int64_t source_stride = 0;
  int64_t parts = 1;   ///< a power of two
  Walk<3> lines = {};  ///< the indices, the source and the output, without `dim`

  /// Few lines would leave most of a GPU idle, so there each is shared by threads that own different rows.
  static int64_t parts_per_line(Device device, int64_t lines, int64_t rows) {
    constexpr int64_t kEnoughThreads = 32768;
    if (device.is_cpu()) return 1;
    return static_cast<int64_t>(std::bit_floor(
        static_cast<uint64_t>(std::max<int64_t>(1, std::min(rows / 8, kEnoughThreads / lines)))));
  }

  LOCKSTEP_KERNEL_CODE void operator()(int64_t i) const {
    if (!is_floating_point(source_dtype)) return add<int64_t>(i);
    return source_dtype == DType::F64 ? add<double>(i) : add<float>(i);
  }

  template <class T>
  LOCKSTEP_KERNEL_CODE void add(int64_t i) const {
    const int64_t part = i / lines.numel;
    int64_t offsets[3];
    lines.locate(i - part * lines.numel, offsets);
    for (int64_t j = 0; j < length; ++j) {
      const int64_t index = indices[offsets[0] + j * index_stride];
      if ((index & (parts - 1)) != part || !dim.admits(index)) continue;
      static_cast<T*>(out)[offsets[2] + index * dim.stride] +=
          load<T>(source, source_dtype, offsets[1] + j * source_stride);
    }
  }
};

/// out[i] = i.
struct Iota {
  int64_t* out = nullptr;

  LOCKSTEP_KERNEL_CODE void operator()(int64_t i) const { out[i] = i; }
};

}  // namespace lockstep::kernels
