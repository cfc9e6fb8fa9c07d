#pragma once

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

/// The transpose of `Gather`. An item owns one line of the output along `dim`, or one part of it, and adds to
/// it in order, so the sum is deterministic and needs no atomics.
struct ScatterAdd {
  void* out = nullptr;  ///< in the source's compute type
  const void* source = nullptr;
  DType source_dtype = DType::F32;
  const int64_t* indices = nullptr;
  IndexedDim dim = {};
  int64_t length = 0;  ///< of the source and the indices along `dim`
  int64_t index_stride = 0;
  int64_t source_stride = 0;
  int64_t parts = 1;
  Walk<3> lines = {};  ///< the indices, the source and the output, without `dim`
  /// If not 0, a part is a stretch of the source, and has an output of its own, this far from the one before.
  /// Otherwise it is a stretch of the output, and looks through all the indices.
  int64_t part_stride = 0;

  /// Whether so few lines would leave most of a GPU idle.
  static bool would_idle(Device device, int64_t lines) { return device.is_cuda() && lines < (1 << 17); }

  LOCKSTEP_KERNEL_CODE void operator()(int64_t i) const {
    if (!is_floating_point(source_dtype)) return add<int64_t>(i);
    return source_dtype == DType::F64 ? add<double>(i) : add<float>(i);
  }

  template <class T>
  LOCKSTEP_KERNEL_CODE void add(int64_t i) const {
    const int64_t part = i / lines.numel;
    int64_t offsets[3];
    lines.locate(i - part * lines.numel, offsets);
    const bool shares_source = part_stride != 0;
    const int64_t low = shares_source ? 0 : dim.size * part / parts;
    const int64_t high = shares_source ? dim.size : dim.size * (part + 1) / parts;
    const int64_t end = shares_source ? length * (part + 1) / parts : length;
    for (int64_t j = shares_source ? length * part / parts : 0; j < end; ++j) {
      const int64_t index = indices[offsets[0] + j * index_stride];
      if (!dim.admits(index) || index < low || index >= high) continue;
      static_cast<T*>(out)[part * part_stride + offsets[2] + index * dim.stride] +=
          load<T>(source, source_dtype, offsets[1] + j * source_stride);
    }
  }
};

/// Restates a scatter for `EmbeddingGrad`: item i writes where row i of the source goes, or `nowhere` for a
/// bad index.
struct ScatterRows {
  int64_t* rows = nullptr;
  const int64_t* indices = nullptr;
  IndexedDim dim = {};
  Walk<2> walk = {};  ///< the indices, then the output with a zero stride along `dim`; its strides count rows
  int64_t nowhere = 0;

  LOCKSTEP_KERNEL_CODE void operator()(int64_t i) const {
    int64_t offsets[2];
    walk.locate(i, offsets);
    const int64_t index = indices[offsets[0]];
    rows[i] = dim.admits(index) ? offsets[1] + index * dim.stride : nowhere;
  }
};

/// out[i] = i.
struct Iota {
  int64_t* out = nullptr;

  LOCKSTEP_KERNEL_CODE void operator()(int64_t i) const { out[i] = i; }
};

}  // namespace lockstep::kernels
