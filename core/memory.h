#pragma once

// For kernels of your own, with `Tensor::data_ptr`: tensors over memory that you hold, and the stream to
// launch on.

#include <functional>

#include <lockstep/core/creation.h>

struct CUstream_st;  // NOLINT(readability-identifier-naming): what `cudaStream_t` points to

namespace lockstep {

/// Gets the pointer when the last tensor over it is gone and the device is done with it. It must not throw.
/// For a GPU, dropping that tensor waits.
using BlobDeleter = std::function<void(void*)>;

namespace detail {
Tensor wrap_blob(void* data, std::optional<DType> pointee, const Shape& shape,
                 const std::optional<Shape>& strides, BlobDeleter deleter, const TensorOptions& options);
}

/// A tensor over memory on `options.device`, without a copy. Its dtype is T's, and for `void` that of the
/// options. Strides count elements. Without a deleter, the memory must outlive the tensor, its views and the
/// graphs that have saved it. If the call throws, the memory stays yours.
template <class T>
Tensor from_blob(T* data, const Shape& shape, const Shape& strides, BlobDeleter deleter,
                 const TensorOptions& options = {}) {
  return detail::wrap_blob(data, detail::stored_dtype<T>(), shape, strides, std::move(deleter), options);
}
template <class T>
Tensor from_blob(T* data, const Shape& shape, const Shape& strides, const TensorOptions& options = {}) {
  return from_blob(data, shape, strides, nullptr, options);
}
template <class T>
Tensor from_blob(T* data, const Shape& shape, BlobDeleter deleter, const TensorOptions& options = {}) {
  return detail::wrap_blob(data, detail::stored_dtype<T>(), shape, std::nullopt, std::move(deleter), options);
}
template <class T>
Tensor from_blob(T* data, const Shape& shape, const TensorOptions& options = {}) {
  return from_blob(data, shape, BlobDeleter(), options);
}

/// Makes that GPU current, and returns the `cudaStream_t` on which this thread's ops run. Ask for each
/// launch, since a `CudaGraph` captures on a stream of its own.
CUstream_st* current_stream(Device device);

}  // namespace lockstep
