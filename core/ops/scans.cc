// Sums and products are both cases of y[i] = a[i] * y[i - 1] + b[i]. Its gradient is the same recurrence from
// the other end, with no division, so zeros need no care in any derivative.

#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/joining.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/rearranging.h>
#include <lockstep/core/scans.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/for_each.h>
#include <lockstep/core/tensor/reduce.h>
#include <lockstep/kernels/calls/scan.h>

namespace lockstep {

using namespace detail;

namespace {

/// For [outer, length, inner], which is not empty.
Tensor run_scan(const char* op, const Tensor& a, const Tensor& b, bool is_of_chunks = false) {
  const int64_t length = b.size(1);
  const int64_t chunk = kernels::Scan::chunk_for(length, b.device());
  const Shape of_chunks{b.size(0), kernels::ceil_div(length, chunk), b.size(2)};
  kernels::Scan call{.dtype = b.dtype(),
                     .length = length,
                     .inner = b.size(2),
                     .chunk = chunk,
                     .a = data(a),
                     .b = data(b),
                     .is_of_chunks = is_of_chunks};
  Tensor carries;
  if (chunk < length) {
    const DType dtype = is_floating_point(b.dtype()) ? DType::F64 : DType::I64;
    const Tensor products = a.defined() ? allocate(op, of_chunks, dtype, b.device()) : Tensor();
    const Tensor sums = allocate(op, of_chunks, dtype, b.device());
    call.chunk_a = data(products);
    call.chunk_b = data(sums);
    for_each(op, b.device(), of_chunks.numel(), call);
    carries = run_scan(op, products, sums, /*is_of_chunks=*/true);
    call.chunk_b = data(carries);
  }
  const Tensor y = allocate(op, b.shape(), b.dtype(), b.device());
  call.y = data(y);
  for_each(op, b.device(), of_chunks.numel(), call);
  return y;
}

/// Moves each element one step on along dimension 1, behind a 0.
Tensor delayed(const Tensor& x) { return pad(x, {0, 0, 1, -1}); }

/// Recorded. `a` may be undefined.
Tensor recurrence(const char* op, const Tensor& a, const Tensor& b) {
  const Tensor y = run_scan(op, a.defined() ? a.detach().contiguous() : a, b.detach().contiguous());
  return record(op, y, {a, b}, {a, {y, kFor<0>}}, [op](GradContext& ctx) {
    const Tensor factors = ctx.saved(0);
    const Tensor db =
        flip(recurrence(op, factors.defined() ? delayed(flip(factors, 1)) : factors, flip(ctx.grad(), 1)), 1);
    if (ctx.needs(0)) ctx.give(0, pad(db.slice(1, 1) * ctx.saved(1).slice(1, 0, -1), {0, 0, 1, 0}));
    ctx.give(1, db);
  });
}

DType scan_dtype(const Tensor& x) {
  return is_floating_point(x.dtype()) ? autocast_wide(x.dtype()) : DType::I64;
}

/// In the compute type.
Tensor scan(const char* op, const Tensor& x, int given_dim, bool multiplies) {
  const int dim = wrap_dim(op, given_dim, x.shape());
  const Tensor wide = x.to(kernels::compute_dtype(x.dtype()));
  if (x.numel() == 0 || x.dim() == 0) return wide.clone();
  const Tensor lines = wide.reshape({part(x.shape(), 0, dim).numel(), x.size(dim), -1});
  const Tensor y = multiplies ? recurrence(op, lines, pad(lines.slice(1, 0, 1), {0, 0, 0, x.size(dim) - 1}))
                              : recurrence(op, {}, lines);
  return y.view(x.shape());
}

}  // namespace

Tensor cumsum(const Tensor& x, int dim) { return scan("cumsum", x, dim, false).to(scan_dtype(x)); }
Tensor cumprod(const Tensor& x, int dim) { return scan("cumprod", x, dim, true).to(scan_dtype(x)); }

Tensor Tensor::prod(const Dims& dims, bool keepdim) const {
  const Axes axes("prod", shape(), dims);
  // In f64, since a partial product may leave the range that the result is in.
  Tensor y = to(is_floating_point(dtype()) ? DType::F64 : DType::I64);
  for (int d = 0; d < dim(); ++d) {
    if (axes.contains(d)) y = size(d) == 0 ? y.sum(d, true) + 1 : scan("prod", y, d, true).slice(d, -1);
  }
  return y.to(scan_dtype(*this)).clone().view(axes.result_shape(keepdim));
}

}  // namespace lockstep
