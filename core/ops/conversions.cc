// Copies in another dtype, layout or device.

#include <lockstep/core/autograd/node.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/core/tensor/memory_format.h>
#include <lockstep/kernels/runtime/capture.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep {

using namespace detail;

namespace {

void pass_through(GradContext& ctx) { ctx.give(0, ctx.grad()); }

}  // namespace

Tensor detail::converted(const char* op, const Tensor& x, DType dtype, MemoryFormat format) {
  const Tensor out = allocate(op, x.shape(), dtype, x.device(), format);
  copy_into(out, x, op);
  return record(op, out, {x}, {}, pass_through);
}

Tensor Tensor::to(DType dtype) const {
  return dtype == impl().dtype ? *this : converted("to", *this, dtype, format_of(*this));
}
Tensor Tensor::to(MemoryFormat format) const { return contiguous(format); }
Tensor Tensor::contiguous() const {
  return is_contiguous() ? *this : converted("contiguous", *this, dtype(), MemoryFormat::Contiguous);
}
Tensor Tensor::clone() const { return converted("clone", *this, dtype(), format_of(*this)); }

Tensor Tensor::contiguous(MemoryFormat format) const {
  if (format == MemoryFormat::ChannelsLast && dim() != 4)
    fail("MemoryFormat::ChannelsLast: the tensor must be [N, C, H, W], got ", shape());
  if (!is_contiguous(format)) return converted("contiguous", *this, dtype(), format);
  if (format_of(*this) == format) return *this;
  // The elements are in place, and only the mark has to change.
  Tensor view = make_view(*this, shape(), strides_in(format, shape()));
  view.impl().opted_in = format == MemoryFormat::ChannelsLast;
  return record_same_elements("contiguous", std::move(view), *this);
}

Tensor Tensor::to(Device device) const {
  if (device == impl().device) return *this;
  kernels::refuse_read_in_capture("to", impl().device);
  const MemoryFormat format = format_of(*this);
  const Tensor out = allocate("to", shape(), dtype(), device, format);
  if (device.is_cpu()) {
    kernels::runtime(impl().device).read(data(out), data(detach().to(format)), byte_size(out));
  } else {
    kernels::runtime(device).write(data(out), data(detach().to(Device::cpu()).to(format)), byte_size(out));
  }
  return record("to", out, {*this}, {}, pass_through);
}

}  // namespace lockstep
