// The handle itself: its layout, and reading its values.

#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep {

using namespace detail;

void Tensor::refuse_undefined() {
  fail(
      "Tensor: this tensor is undefined; it was default-constructed, or is a gradient that no backward has "
      "produced");
}

void Tensor::refuse_host_copy() const {
  throw OutOfMemoryError(
      concat("to_vector: the host has no memory for a copy of ", shape(), "; read it in slices"));
}

const Shape& Tensor::shape() const& { return impl().shape; }
const Shape& Tensor::strides() const& { return impl().strides; }
DType Tensor::dtype() const { return impl().dtype; }
Device Tensor::device() const { return impl().device; }
bool Tensor::is_contiguous() const { return impl().contiguous; }

int64_t Tensor::size(int dim) const {
  if (shape().empty()) fail("size: a 0-d tensor has no dimensions");
  return shape()[wrap_dim("size", dim, shape())];
}

void Tensor::read(const char* op, void* destination, DType as, int64_t count) const {
  if (numel() != count) fail(op, ": the tensor has shape ", shape(), "; it must have exactly one element");
  kernels::refuse_read_in_capture(op, device());
  const auto modes = plain_modes();
  const Tensor values = (dtype() == as ? *this : to(Device::cpu()).to(as)).contiguous();
  kernels::runtime(values.device()).read(destination, data(values), byte_size(values));
}

Tensor Tensor::detach() const {
  const TensorImpl& from = impl();
  return Tensor(std::make_shared<TensorImpl>(TensorImpl{from.storage,
                                                        from.data,
                                                        from.shape,
                                                        from.strides,
                                                        from.dtype,
                                                        from.device,
                                                        from.contiguous,
                                                        from.opted_in,
                                                        nullptr,
                                                        {}}));
}

}  // namespace lockstep
