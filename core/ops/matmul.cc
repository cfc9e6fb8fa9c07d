
#include <lockstep/core/autograd/node.h>
#include <lockstep/core/matmul.h>
#include <lockstep/core/ops/autocast.h>
#include <lockstep/core/ops/matmul.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/core/tensor/memory_format.h>
#include <lockstep/kernels/calls/gemm.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep {

using namespace detail;

namespace {

/// Describes `factor` to BLAS, which needs one unit stride. It is replaced by a copy if it has none.
kernels::Matrix as_matrix(Factor& factor) {
  const Tensor& x = factor.tensor;
  const int rank = x.dim();
  const int64_t batch_stride = rank >= 3 && x.size(-3) > 1 ? x.strides()[rank - 3] : x.size(-1) * x.size(-2);
  for (const bool flipped : {false, true}) {
    const int outer = rank - (flipped ? 1 : 2);
    const int inner = rank - (flipped ? 2 : 1);
    // The stride of a dimension of size 1 is arbitrary, but BLAS checks it all the same.
    const int64_t row_stride = x.shape()[outer] == 1 ? x.shape()[inner] : x.strides()[outer];
    if ((x.strides()[inner] == 1 || x.shape()[inner] == 1) && row_stride >= x.shape()[inner] &&
        batch_stride != 0) {
      return {.data = data(x),
              .row_stride = row_stride,
              .transposed = flipped != factor.transposed,
              .batch_stride = batch_stride};
    }
  }
  factor.tensor = converted("clone", x.detach(), x.dtype(), MemoryFormat::Contiguous);
  return as_matrix(factor);
}

/// The call for out = a * b. The factors must outlive it.
kernels::Gemm gemm_for(const Tensor& out, Factor& a, Factor& b) {
  const int64_t batch = a.tensor.dim() == 3 ? a.tensor.size(0) : 1;
  const int64_t row_stride = a.rows() > 1 ? out.strides()[out.dim() - 2] : b.columns();
  return {.dtype = a.tensor.dtype(),
          .batch = batch,
          .m = a.rows(),
          .n = b.columns(),
          .k = a.columns(),
          .a = as_matrix(a),
          .b = as_matrix(b),
          .out = data(out),
          .out_row_stride = row_stride,
          .out_batch_stride = batch > 1 ? out.strides()[0] : a.rows() * row_stride,
          .wide_out = out.dtype() != a.tensor.dtype(),
          .tf32 = thread_modes.tf32};
}

/// The values of a bias that is still in its own dtype. A parameter's 16-bit copy is reused while current.
Tensor rounded_bias(const Tensor& bias, DType dtype) {
  if (!bias.defined() || bias.dtype() == dtype) return bias;
  const ModeGuard modes({.grad = false, .autocast = dtype, .internal = true});
  return autocast_narrow(bias);
}

/// Hands a * b to an input as its gradient, where it can straight into the f32 or f64 array that collects it.
/// Returns the sums of the rows of `a`, if `with_sums` and that came for free.
Tensor give_product(GradContext& ctx, int input, const char* op, Factor a, Factor b, bool with_sums = false) {
  Tensor sums;
  const auto write = [&](const Deposit& deposit) {
    const Tensor& out = deposit.buffer;
    // Those sums would get the product's factors too.
    const bool is_unweighted = deposit.factor == 1 && deposit.weight == nullptr && deposit.scale == nullptr;
    if (with_sums && is_unweighted && kernels::Gemm::gives_row_sums(out.device()) && a.tensor.is_contiguous())
      sums = allocate(op, a.rows(), out.dtype(), out.device());
    kernels::Gemm call = gemm_for(out, a, b);
    call.accumulate = deposit.accumulate;
    call.alpha = deposit.factor;
    call.weight = deposit.weight;
    call.scale = deposit.scale;
    call.row_sums = data(sums);
    kernels::dispatch(op, out.device(), call);
  };
  const bool is_plain = a.tensor.dim() == 2 && a.tensor.numel() > 0 && b.tensor.numel() > 0;
  if (!is_plain || !ctx.deposit(input, std::cref(write))) ctx.give(input, product(op, a, b));
  return sums;
}

/// x[..., k] times one matrix, as a single GEMM.
Tensor rows_times(const char* op, const Tensor& x, const Factor& matrix, const Tensor& bias = {}) {
  if (x.dim() == 2) return product(op, {x}, matrix, bias);
  const Shape leading = part(x.shape(), 0, x.dim() - 1);
  return product(op, {x.reshape({leading.numel(), x.size(-1)})}, matrix, bias)
      .view(join(leading, matrix.columns()));
}

Tensor batched(const Tensor& a, const Tensor& b) {
  const std::optional<Shape> common =
      try_broadcast(part(a.shape(), 0, a.dim() - 2), part(b.shape(), 0, b.dim() - 2));
  if (!common)
    fail("matmul: cannot multiply ", a.shape(), " by ", b.shape(), "; the batch sizes do not broadcast");
  const Shape& batch = *common;
  const auto stacked = [&](const Tensor& x) {
    return x.expand(join(batch, {x.size(-2), x.size(-1)})).reshape({batch.numel(), x.size(-2), x.size(-1)});
  };
  return product("matmul", {stacked(a)}, {stacked(b)}).view(join(batch, {a.size(-2), b.size(-1)}));
}

}  // namespace

void detail::multiply_into(const char* op, const Tensor& out, Factor a, Factor b,
                           const ProductOptions& options) {
  Tensor bias = rounded_bias(options.bias, a.tensor.dtype());
  if (bias.defined() && !bias.is_contiguous()) bias = bias.detach().clone();
  kernels::Gemm call = gemm_for(out, a, b);
  call.bias = data(bias);
  call.accumulate = options.accumulate;
  kernels::dispatch(op, out.device(), call);
}

// Transposes are flags rather than views, so that each gradient comes out in its input's own layout.
Tensor detail::product(const char* op, const Factor& a, const Factor& b, const Tensor& bias) {
  const Shape batch = part(a.tensor.shape(), 0, a.tensor.dim() - 2);
  const Tensor out = allocate(op, join(batch, {a.rows(), b.columns()}), a.tensor.dtype(), a.tensor.device());
  if (out.numel() == 0 || a.columns() == 0) {
    copy_into(out, bias.defined() ? TensorOrScalar(bias) : 0);
  } else {
    multiply_into(op, out, a, b, {.bias = bias});
  }
  return record(op, out, {a.tensor, b.tensor, bias}, {{b.tensor, kFor<0>}, {a.tensor, kFor<1>}},
                [op, flip_a = a.transposed, flip_b = b.transposed](GradContext& ctx) {
                  const Tensor& g = ctx.grad();
                  if (ctx.needs(0)) {
                    flip_a ? give_product(ctx, 0, op, {ctx.saved(0), flip_b}, {g, true})
                           : give_product(ctx, 0, op, {g}, {ctx.saved(0), !flip_b});
                  }
                  Tensor sums;
                  if (ctx.needs(1)) {
                    sums = flip_b ? give_product(ctx, 1, op, {g, true}, {ctx.saved(1), flip_a}, ctx.needs(2))
                                  : give_product(ctx, 1, op, {ctx.saved(1), !flip_a}, {g});
                  }
                  ctx.give(2, sums.defined() ? sums : g);
                });
}

void detail::check_linear(const char* op, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (x.dim() == 0 || weight.dim() != 2 || x.size(-1) != weight.size(1)) {
    fail(op, ": cannot apply a weight of ", weight.shape(), " to ", x.shape(),
         "; they must be [out, in] and [..., in]");
  }
  check_shape(op, "the bias", bias, weight.size(0));
  check_floating(op, x);
  for (const Tensor* other : {&weight, &bias}) {
    if (other->defined() && autocast_narrowed(other->dtype()) != autocast_narrowed(x.dtype()))
      check_same_dtype_and_device(op, x, *other);
    check_same_device(op, x, *other);
  }
}

LinearArguments::LinearArguments(const char* op, const Tensor& x, const Tensor& given_weight,
                                 const Tensor& given_bias)
    : bias(given_bias) {
  check_linear(op, x, given_weight, bias);
  input = autocast_narrow(x);
  weight = autocast_narrow(given_weight);
}

Tensor LinearArguments::apply(const char* op, bool differentiates_bias) const {
  return rows_times(op, input, {weight, true},
                    differentiates_bias ? bias : rounded_bias(bias, input.dtype()).detach());
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  if (a.dim() == 0 || b.dim() == 0)
    fail("matmul: cannot multiply ", a.shape(), " by ", b.shape(), "; use * for a 0-d tensor");
  if (a.size(-1) != b.size(b.dim() == 1 ? 0 : -2))
    fail("matmul: cannot multiply ", a.shape(), " by ", b.shape(), "; the inner sizes differ");
  const Tensor left = autocast_narrow(a);
  const Tensor right = autocast_narrow(b);
  check_floating("matmul", left);
  check_same_dtype_and_device("matmul", left, right);
  if (b.dim() == 1) return rows_times("matmul", left, {right.unsqueeze(1)}).squeeze(-1);
  if (b.dim() == 2) return rows_times("matmul", left, {right});
  return a.dim() == 1 ? batched(left.unsqueeze(0), right).squeeze(-2) : batched(left, right);
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return LinearArguments("linear", x, weight, bias).apply("linear");
}

}  // namespace lockstep
