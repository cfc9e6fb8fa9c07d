// The handle itself: layout, reading and conversion.

#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/kernels/math/walk.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep {

using namespace detail;

namespace {

bool is_row_major(const Shape& shape, const Shape& strides) {
  int64_t expected = 1;
  for (int d = shape.size() - 1; d >= 0; expected *= shape[d--]) {
    if (shape[d] != 1 && strides[d] != expected) return shape.numel() == 0;
  }
  return true;
}

void pass_through(GradContext& ctx) { ctx.give(0, ctx.grad()); }

Tensor converted(const char* op, const Tensor& x, DType dtype) {
  const Tensor out = allocate(op, x.shape(), dtype, x.device());
  copy_into(out, x, op);
  return record(op, out, {x}, {}, pass_through);
}

}  // namespace

Tensor detail::allocate(const char* op, const Shape& shape, DType dtype, Device device) {
  check_sizes(op, shape);
  kernels::Buffer buffer(device, static_cast<size_t>(shape.numel()) * element_size(dtype));
  Tensor result = borrow(buffer.data(), shape, dtype, device);
  result.impl().storage->buffer = std::move(buffer);
  return result;
}

Tensor detail::borrow(void* address, const Shape& shape, DType dtype, Device device,
                      std::shared_ptr<Storage> owner) {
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

Tensor detail::make_view(const Tensor& x, const Shape& shape, const Shape& strides, int64_t offset) {
  Tensor view = x.detach();
  TensorImpl& impl = view.impl();
  if (shape.numel() > 0) impl.data = kernels::advance(impl.data, impl.dtype, offset);
  impl.shape = shape;
  impl.strides = strides;
  impl.contiguous = is_row_major(shape, strides);
  impl.base = x.impl().base.defined() ? x.impl().base : x;
  return view;
}

void Tensor::refuse_undefined() {
  fail(
      "Tensor: this tensor is undefined; it was default-constructed, or is a gradient that no backward has "
      "produced");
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
  if (device().is_cuda()) kernels::refuse_read_in_capture(op);
  const auto modes = plain_modes();
  const Tensor values = (dtype() == as ? *this : to(Device::cpu()).to(as)).contiguous();
  kernels::runtime(values.device()).read(destination, data(values), byte_size(values));
}

Tensor Tensor::to(DType dtype) const { return dtype == impl().dtype ? *this : converted("to", *this, dtype); }
Tensor Tensor::contiguous() const {
  return is_contiguous() ? *this : converted("contiguous", *this, dtype());
}
Tensor Tensor::clone() const { return converted("clone", *this, dtype()); }

Tensor Tensor::to(Device device) const {
  if (device == impl().device) return *this;
  if (impl().device.is_cuda()) kernels::refuse_read_in_capture("to");
  const Tensor out = allocate("to", shape(), dtype(), device);
  if (device.is_cpu()) {
    kernels::runtime(impl().device).read(data(out), data(detach().contiguous()), byte_size(out));
  } else {
    kernels::runtime(device).write(data(out), data(detach().to(Device::cpu()).contiguous()), byte_size(out));
  }
  return record("to", out, {*this}, {}, pass_through);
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
                                                        nullptr,
                                                        {}}));
}

}  // namespace lockstep
