// Copies in another dtype, layout or device.

#include <lockstep/core/autograd/node.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep {

using namespace detail;

namespace {

void pass_through(GradContext& ctx) { ctx.give(0, ctx.grad()); }

Tensor converted(const char* op, const Tensor& x, DType dtype) {
  const Tensor out = allocate(op, x.shape(), dtype, x.device());
  copy_into(out, x, op);
  return record(op, out, {x}, {}, pass_through);
}

}  // namespace

Tensor Tensor::to(DType dtype) const { return dtype == impl().dtype ? *this : converted("to", *this, dtype); }
Tensor Tensor::contiguous() const {
  return is_contiguous() ? *this : converted("contiguous", *this, dtype());
}
Tensor Tensor::clone() const { return converted("clone", *this, dtype()); }

Tensor Tensor::to(Device device) const {
  if (device == impl().device) return *this;
  kernels::refuse_read_in_capture("to", impl().device);
  const Tensor out = allocate("to", shape(), dtype(), device);
  if (device.is_cpu()) {
    kernels::runtime(impl().device).read(data(out), data(detach().contiguous()), byte_size(out));
  } else {
    kernels::runtime(device).write(data(out), data(detach().to(Device::cpu()).contiguous()), byte_size(out));
  }
  return record("to", out, {*this}, {}, pass_through);
}

}  // namespace lockstep
