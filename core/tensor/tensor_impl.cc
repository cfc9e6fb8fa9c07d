#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/math/walk.h>

namespace lockstep::detail {
namespace {

bool is_row_major(const Shape& shape, const Shape& strides) {
  int64_t expected = 1;
  for (int d = shape.size() - 1; d >= 0; expected *= shape[d--]) {
    if (shape[d] != 1 && strides[d] != expected) return shape.numel() == 0;
  }
  return true;
}

}  // namespace

Tensor allocate(const char* op, const Shape& shape, DType dtype, Device device) {
  check_sizes(op, shape);
  kernels::Buffer buffer(device, static_cast<size_t>(shape.numel()) * element_size(dtype));
  Tensor result = borrow(buffer.data(), shape, dtype, device);
  result.impl().storage->buffer = std::move(buffer);
  return result;
}

Tensor borrow(void* address, const Shape& shape, DType dtype, Device device, std::shared_ptr<Storage> owner) {
  auto impl = std::make_shared<TensorImpl>();
  impl->storage = std::make_shared<Storage>();
  impl->storage->owner = std::move(owner);
  impl->data = address;
  impl->shape = shape;
  impl->strides = kernels::contiguous_strides(shape);
  impl->dtype = dtype;
  impl->device = device;
  note_use(*impl, /*is_new=*/true);
  return Tensor(std::move(impl));
}

Tensor make_view(const Tensor& x, const Shape& shape, const Shape& strides, int64_t offset) {
  Tensor view = x.detach();
  TensorImpl& impl = view.impl();
  if (shape.numel() > 0) impl.data = kernels::advance(impl.data, impl.dtype, offset);
  impl.shape = shape;
  impl.strides = strides;
  impl.contiguous = is_row_major(shape, strides);
  impl.base = x.impl().base.defined() ? x.impl().base : x;
  return view;
}

}  // namespace lockstep::detail
