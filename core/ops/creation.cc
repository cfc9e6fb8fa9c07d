#include <algorithm>
#include <cmath>

#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/for_each.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/core/tensor/memory_format.h>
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
  const DType dtype = options.dtype.value_or(otherwise);
  check_fits(op, value, dtype);
  const Tensor out = allocate(op, shape, dtype, options.device);
  copy_into(out, value);
  return out.requires_grad_(options.requires_grad);
}

Tensor iota(const char* op, double count, Device device) {
  if (!(count < 0x1p60)) fail(op, ": cannot make ", count, " elements");
  Tensor out = allocate(op, static_cast<int64_t>(count), DType::I64, device);
  for_each(op, device, out.numel(), kernels::Iota{data<int64_t>(out)});
  return out;
}

/// Refuses a dtype that cannot hold both ends, or in which neighbours would become equal.
void check_steps(const TensorOrScalar& first, const TensorOrScalar& last, double step, DType dtype) {
  const char* op = "arange";
  for (const TensorOrScalar& end : {first, last}) check_fits(op, end, dtype);
  if (!is_floating_point(dtype)) {
    if (first.real() != std::trunc(first.real()) || step != std::trunc(step))
      fail(op, ": ", dtype, " cannot go from ", first.real(), " in steps of ", step,
           "; use a floating-point dtype");
    const auto [low, high] = std::minmax({first.real(), last.real()});
    if (dtype == DType::Bool && (low < 0 || high > 1)) fail(op, ": bool holds only 0 and 1");
    return;
  }
  const double largest = std::max(std::abs(first.real()), std::abs(last.real()));
  const double spacing = spacing_below(dtype, largest);
  // Values halfway between two of the dtype's round to the even one, from both sides.
  const bool meet = std::abs(step) == spacing && std::fmod(largest, spacing) == spacing / 2;
  if (first.real() != last.real() && (std::abs(step) < spacing || meet))
    fail(op, ": near ", largest, ", ", dtype, " cannot take steps of ", step, "; use a wider dtype");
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
  return laid_out(filled("full_like", other.shape(), value, {.device = other.device()}, other.dtype()),
                  format_of(other));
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
  const long double count = std::ceil(steps);
  const DType dtype = options.dtype.value_or(integral ? DType::I64 : DType::F32);
  if (count > 0) {
    const TensorOrScalar last =
        integral ? TensorOrScalar(static_cast<int64_t>(exact(start) + (count - 1) * exact(step)))
                 : start.real() + static_cast<double>(count - 1) * step.real();
    check_steps(start, last, step.real(), dtype);
  }
  const Tensor positions = iota("arange", static_cast<double>(count), options.device);
  return finish(positions.to(integral ? DType::I64 : DType::F64) * step + start, options, dtype);
}

Tensor linspace(double start, double end, int64_t steps, const TensorOptions& options) {
  const char* op = "linspace";
  if (steps < 0) fail(op, ": the number of steps cannot be negative, got ", steps);
  for (const double bound : {start, end}) check_fits(op, bound, options.dtype.value_or(DType::F32));
  if (options.dtype == DType::Bool && (std::min(start, end) < 0 || std::max(start, end) > 1))
    fail(op, ": bool holds only 0 and 1");
  const int64_t gaps = std::max<int64_t>(steps - 1, 1);
  const Tensor positions = iota(op, static_cast<double>(steps), options.device).to(DType::F64);
  if (!std::isfinite((end - start) * static_cast<double>(gaps)))
    return finish(map<formula::Lerp>(op, {start, end, positions / gaps}), options, DType::F32);
  // Multiplying before dividing makes whole steps exact, and measuring from the nearer end makes both ends
  // so.
  const Tensor from_start = start + positions * (end - start) / gaps;
  const Tensor from_end = end - (gaps - positions) * (end - start) / gaps;
  return finish(where(positions <= gaps / 2, from_start, from_end), options, DType::F32);
}

Tensor detail::from_host(const void* source, DType stored, const Shape& shape, const TensorOptions& options) {
  if (const DType dtype = options.dtype.value_or(stored); dtype != stored) {
    for (int64_t i = 0, count = shape.numel(); i < count; ++i) {
      check_fits("tensor",
                 is_floating_point(stored) ? TensorOrScalar(kernels::load<double>(source, stored, i))
                                           : kernels::load<int64_t>(source, stored, i),
                 dtype);
    }
  }
  const Tensor out = allocate("tensor", shape, stored, options.device);
  kernels::runtime(options.device).write(data(out), source, byte_size(out));
  return finish(out, options, stored);
}

void detail::refuse_ragged_rows() { fail("tensor: the rows have different lengths"); }

}  // namespace lockstep
