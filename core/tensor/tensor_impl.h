#pragma once

// What is behind a `Tensor`. A tensor is a handle to a `TensorImpl`, which is a layout over a `Storage`;
// views share the storage. Every in-place write raises the storage's version, and that is how saved tensors,
// 16-bit copies and the ranks' checks notice a change. Code that hands a kernel an address to write must
// raise it too.

#include <atomic>

#include <lockstep/core/tensor.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::detail {

struct NarrowCopy;
struct Node;
class CapturedStep;

using Operands = std::initializer_list<TensorOrScalar>;

/// Only grows. A checkpoint advances it, to tell the tensors that its function makes from older ones.
inline constinit std::atomic<uint64_t> storage_epoch = 0;

struct Storage {
  kernels::Buffer buffer;
  std::shared_ptr<Storage> owner = {};  ///< holds the memory instead, for a slice with a version of its own
  uint64_t version = 0;                 ///< counts in-place writes
  bool is_gradient = false;             ///< a backward may write it, and so must not also be reading it
  bool read_only = false;    ///< a computed copy of a gradient, where a write would silently be lost
  uint32_t relocations = 0;  ///< how often `relocate` has left it behind
  uint64_t epoch = storage_epoch.load(std::memory_order_relaxed);
  std::shared_ptr<const NarrowCopy> narrow_copy = {};     ///< see narrow_copy.h
  std::vector<std::weak_ptr<TensorImpl>> snapshots = {};  ///< see snapshot.h
};

struct TensorImpl {
  std::shared_ptr<Storage> storage;
  void* data = nullptr;
  Shape shape;
  Shape strides;
  DType dtype = DType::F32;
  Device device;
  bool contiguous = true;
  bool opted_in = false;       ///< to channels-last; see memory_format.h
  std::shared_ptr<Node> node;  ///< where this tensor's gradient goes
  Tensor base;                 ///< what it is a view of
};

/// Set while this thread captures a `CudaGraph`.
inline constinit thread_local CapturedStep* step_in_capture = nullptr;
void note_in_capture(const TensorImpl& tensor, bool is_new);  // in capture/captured_step.cc

/// A capture has to know all the memory that its kernels use. `data` and `version` tell it, and code that
/// takes an address straight from a `TensorImpl` must call this.
inline void note_use(const TensorImpl& tensor, bool is_new = false) {
  if (step_in_capture != nullptr) [[unlikely]]
    note_in_capture(tensor, is_new);
}

/// The address of the first element, or null for an undefined tensor.
inline void* data(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  note_use(tensor.impl());
  return tensor.impl().data;
}

template <class T>
T* data(const Tensor& tensor) {
  return static_cast<T*>(data(tensor));
}

/// The bytes that the elements take when they are contiguous.
inline size_t byte_size(const Tensor& tensor) {
  return static_cast<size_t>(tensor.numel()) * element_size(tensor.dtype());
}

inline uint64_t& version(const Tensor& tensor) {
  note_use(tensor.impl());
  return tensor.impl().storage->version;
}

/// Uninitialised and contiguous.
Tensor allocate(const char* op, const Shape& shape, DType dtype, Device device);

/// A contiguous tensor, with a version of its own, over memory that `owner` or else the caller keeps alive.
Tensor borrow(void* address, const Shape& shape, DType dtype, Device device,
              std::shared_ptr<Storage> owner = {});

/// A view of `x`'s storage that is not recorded. `offset` counts from `x`'s first element.
Tensor make_view(const Tensor& x, const Shape& shape, const Shape& strides, int64_t offset = 0);

}  // namespace lockstep::detail
