#include <algorithm>
#include <array>

#include <lockstep/core/tensor/memory_format.h>
#include <lockstep/kernels/math/walk.h>

namespace lockstep {
namespace {

constexpr std::array kInnermostFirst{1, 3, 2, 0};

}  // namespace

bool Tensor::is_contiguous(MemoryFormat format) const {
  if (format == MemoryFormat::Contiguous) return is_contiguous();
  if (dim() != 4) return false;
  const Shape dense = detail::strides_in(format, shape());
  return numel() == 0 || std::ranges::all_of(kInnermostFirst, [&](int d) {
           return shape()[d] == 1 || strides()[d] == dense[d];
         });
}

MemoryFormat detail::format_of(const Tensor& x) {
  if (!x.impl().opted_in || x.dim() != 4) return MemoryFormat::Contiguous;
  int64_t inner = 0;
  for (const int d : kInnermostFirst) {
    const int64_t stride = x.strides()[d];
    if (x.shape()[d] <= 1 || stride == 0) continue;
    if (stride < std::exchange(inner, stride)) return MemoryFormat::Contiguous;
  }
  return MemoryFormat::ChannelsLast;
}

MemoryFormat detail::format_among(Operands operands, const Shape& result) {
  if (result.size() != 4) return MemoryFormat::Contiguous;
  const auto is_whole = [&](const TensorOrScalar& x) {
    return x.tensor().defined() && x.tensor().shape() == result;
  };
  const bool has_whole = std::ranges::any_of(operands, is_whole);
  for (const TensorOrScalar& x : operands) {
    if ((has_whole ? is_whole(x) : x.tensor().defined()) && is_channels_last(x.tensor()))
      return MemoryFormat::ChannelsLast;
  }
  return MemoryFormat::Contiguous;
}

Shape detail::strides_in(MemoryFormat format, const Shape& shape) {
  if (format == MemoryFormat::Contiguous) return kernels::contiguous_strides(shape);
  const Shape stored = kernels::contiguous_strides({shape[0], shape[2], shape[3], shape[1]});
  return {stored[0], stored[3], stored[1], stored[2]};
}

Tensor detail::laid_out(Tensor fresh, MemoryFormat format) {
  if (format == MemoryFormat::Contiguous) return fresh;
  TensorImpl& impl = fresh.impl();
  impl.contiguous = fresh.is_contiguous(format);
  impl.strides = strides_in(format, impl.shape);
  impl.opted_in = true;
  return fresh;
}

}  // namespace lockstep
