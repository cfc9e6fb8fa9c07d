#include <cmath>

#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/for_each.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/kernels/calls/indexing.h>

namespace lockstep {

using namespace detail;

namespace {

Tensor filled(const char* op, const Shape& shape, const TensorOrScalar& value, const TensorOptions& options,
              DType otherwise) {
  if (!value.is_scalar() && value.tensor().dim() != 0)
    fail(op, ": the value has shape ", value.tensor().shape(), "; it must be a number");
  if (!value.is_scalar() && value.tensor().requires_grad() && thread_modes.grad) {
    fail(op, ": the value requires a gradient, which would be lost; use expand(), or detach() it");
  }
  const Tensor out = allocate(op, shape, options.dtype.value_or(otherwise), options.device);
  check_fits(op, value, out.dtype());
  copy_into(out, value);
  return out.requires_grad_(options.requires_grad);
}

Tensor iota(const char* op, double count, Device device) {
  if (!(count < 0x1p60)) fail(op, ": cannot make ", count, " elements");
  Tensor out = allocate(op, static_cast<int64_t>(count), DType::I64, device);
  for_each(op, device, out.numel(), kernels::Iota{data<int64_t>(out)});
  return out;
}

Tensor finish(const Tensor& values, const TensorOptions& options, DType otherwise) {
  return values.to(options.dtype.value_or(otherwise))
      .to(options.device)
      .requires_grad_(options.requires_grad);
}

}  // namespace

Tensor empty(const Shape& shape, const TensorOptions& options) {
  return allocate("empty", shape, options.dtype.value_or(DType::F32), options.device)
      .requires_grad_(options.requires_grad);
}

Tensor zeros(const Shape& shape, const TensorOptions& options) {
  return filled("zeros", shape, 0, options, DType::F32);
}
Tensor ones(const Shape& shape, const TensorOptions& options) {
  return filled("ones", shape, 1, options, DType::F32);
}

Tensor full(const Shape& shape, const TensorOrScalar& value, const TensorOptions& options) {
  return filled("full", shape, value, options, result_type({value}));
}

Tensor zeros_like(const Tensor& other) { return full_like(other, 0); }
Tensor ones_like(const Tensor& other) { return full_like(other, 1); }

Tensor full_like(const Tensor& other, const TensorOrScalar& value) {
  return filled("full_like", other.shape(), value, {.device = other.device()}, other.dtype());
}

Tensor eye(int64_t n, const TensorOptions& options) {
  const Tensor out = filled("eye", {n, n}, 0, options, DType::F32);
  copy_into(make_view(out, n, n + 1), 1);
  return out;
}

Tensor arange(const TensorOrScalar& start, const TensorOrScalar& end, const TensorOrScalar& step,
              const TensorOptions& options) {
  if (!start.is_scalar() || !end.is_scalar() || !step.is_scalar())
    fail("arange: start, end and step must be numbers");
  const bool integral = !is_floating_point(result_type({start, end, step}));
  // A long double holds every 64-bit integer.
  const auto exact = [](const TensorOrScalar& value) { return static_cast<long double>(value.integer()); };
  const long double steps =
      integral ? (exact(end) - exact(start)) / exact(step) : (end.real() - start.real()) / step.real();
  if (!std::isfinite(steps) || steps < 0)
    fail("arange: cannot go from ", start.real(), " to ", end.real(), " in steps of ", step.real());
  const Tensor positions = iota("arange", static_cast<double>(std::ceil(steps)), options.device);
  return finish(positions.to(integral ? DType::I64 : DType::F64) * step + start, options,
                integral ? DType::I64 : DType::F32);
}

Tensor linspace(double start, double end, int64_t steps, const TensorOptions& options) {
  if (steps < 0) fail("linspace: the number of steps cannot be negative, got ", steps);
  const Tensor shares = iota("linspace", static_cast<double>(steps), options.device).to(DType::F64) /
                        std::max<int64_t>(steps - 1, 1);
  return finish(map<formula::Lerp>("linspace", {start, end, shares}), options, DType::F32);
}

Tensor detail::from_host(const void* source, DType stored, const Shape& shape, const TensorOptions& options) {
  const Tensor out = allocate("tensor", shape, stored, options.device);
  kernels::runtime(options.device).write(data(out), source, byte_size(out));
  return finish(out, options, stored);
}

void detail::refuse_ragged_rows() { fail("tensor: the rows have different lengths"); }

}  // namespace lockstep
