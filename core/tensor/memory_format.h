#pragma once

// Channels-last is only strides. But strides cannot tell it from a permuted array, whose results have always
// been contiguous, nor from a contiguous one with a single channel or pixel. So `to(ChannelsLast)` also sets
// `TensorImpl::opted_in`, which views inherit, and ops keep the format of a tensor that has both.
//
// A module's weights get the mark without the strides. It makes their convolutions channels-last.

#include <lockstep/core/tensor/tensor_impl.h>

namespace lockstep::detail {

/// The format that results of `x` have. A slice of a channels-last tensor counts as one.
MemoryFormat format_of(const Tensor& x);
inline bool is_channels_last(const Tensor& x) { return format_of(x) == MemoryFormat::ChannelsLast; }

/// Channels-last if any of them is. One that is broadcast, such as a mask, counts only if all are.
MemoryFormat format_among(Operands operands, const Shape& result);

/// Of a tensor without gaps.
Shape strides_in(MemoryFormat format, const Shape& shape);

/// Gives a new contiguous tensor the strides and the mark of `format`, and so reorders what it holds.
Tensor laid_out(Tensor fresh, MemoryFormat format);

inline Tensor allocate(const char* op, const Shape& shape, DType dtype, Device device, MemoryFormat format) {
  return laid_out(allocate(op, shape, dtype, device), format);
}

/// Uninitialised, with the shape, the device and the format of `x`.
inline Tensor allocate_like(const char* op, const Tensor& x, DType dtype) {
  return allocate(op, x.shape(), dtype, x.device(), format_of(x));
}

/// A recorded copy. Defined in ops/conversions.cc.
Tensor converted(const char* op, const Tensor& x, DType dtype, MemoryFormat format);

}  // namespace lockstep::detail
