#include <lockstep/core/autograd/node.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/autocast.h>
#include <lockstep/core/ops/fused.h>
#include <lockstep/core/softmax.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/calls/softmax.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep {

using namespace detail;

namespace {

kernels::Softmax call_for(const Tensor& y, bool log) {
  const int64_t columns = y.dim() == 0 ? 1 : y.size(-1);
  return {.dtype = y.dtype(), .log = log, .rows = y.numel() / columns, .columns = columns, .y = data(y)};
}

Tensor plain_gradient(const Tensor& grad, const Tensor& output, bool log) {
  const Tensor g = grad.to(kernels::compute_dtype(grad.dtype()));
  const Tensor y = output.to(g.dtype());
  return log ? g - exp(y) * g.sum(-1, true) : y * (g - (g * y).sum(-1, true));
}

Tensor fused_gradient(const Tensor& grad, const Tensor& y, bool log) {
  const Tensor g = grad.contiguous();
  Tensor dx = allocate("softmax", y.shape(), y.dtype(), y.device());
  kernels::dispatch("backward", y.device(),
                    kernels::SoftmaxGrad{.forward = call_for(y, log), .dy = data(g), .dx = data(dx)});
  return dx;
}

Tensor along(const char* op, const Tensor& input, int dim, bool log) {
  check_floating(op, input);
  dim = wrap_dim(op, dim, input.shape());
  if (dim < input.dim() - 1)
    return along(op, input.transpose(dim, -1), -1, log).transpose(dim, -1).contiguous();
  const Tensor x = input.to(autocast_wide(input.dtype())).contiguous();
  if (x.numel() == 0) return x.clone();
  const Tensor y = allocate(op, x.shape(), x.dtype(), x.device());
  kernels::Softmax call = call_for(y, log);
  call.x = data(x);
  kernels::dispatch(op, x.device(), call);
  return record(op, y, {x}, {y}, [log](GradContext& ctx) {
    ctx.give(0, fused_or_plain<kernels::SoftmaxGrad>(ctx.grad().device(), fused_gradient, plain_gradient,
                                                     ctx.grad(), ctx.saved(0), log));
  });
}

}  // namespace

Tensor softmax(const Tensor& x, int dim) { return along("softmax", x, dim, false); }
Tensor log_softmax(const Tensor& x, int dim) { return along("log_softmax", x, dim, true); }

}  // namespace lockstep
