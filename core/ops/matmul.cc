
#include <lockstep/core/autograd/node.h>
#include <lockstep/core/matmul.h>
#include <lockstep/core/ops/autocast.h>
#include <lockstep/core/ops/matmul.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/kernels/calls/gemm.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep {

using namespace detail;

namespace {

/// A [rows, columns] or [batch, rows, columns] tensor, or groups of the latter, perhaps standing
/// for its transpose.
struct Factor {
  Tensor tensor;
  bool transposed = false;

  int64_t rows() const { return tensor.size(transposed ? -1 : -2); }
  int64_t columns() const { return tensor.size(transposed ? -2 : -1); }
};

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
              .batch_stride = batch_stride,
              .group_stride = rank == 4 ? x.strides()[0] : 0};
    }
  }
  factor.tensor = x.detach().clone();
  return as_matrix(factor);
}

bool is_interleaved(const Tensor& x) {
  return x.dim() == 4 && x.size(1) > 1 && x.size(2) > 1 && x.strides()[1] < x.strides()[2];
}

Tensor allocate_product(const char* op, const Shape& shape, const Tensor& like, bool interleaved) {
  if (!interleaved) return allocate(op, shape, like.dtype(), like.device());
  return allocate(op, {shape[0], shape[2], shape[1], shape[3]}, like.dtype(), like.device()).transpose(1, 2);
}

Tensor multiply(const char* op, Factor a, Factor b, const Tensor& bias, bool interleaved) {
  const Shape batch = part(a.tensor.shape(), 0, a.tensor.dim() - 2);
  Tensor out = allocate_product(op, join(batch, {a.rows(), b.columns()}), a.tensor, interleaved);
  if (out.numel() == 0 || a.columns() == 0) {
    copy_into(out, bias.defined() ? TensorOrScalar(bias) : 0);
    return out;
  }
  const Tensor dense_bias = bias.defined() && !bias.is_contiguous() ? bias.detach().clone() : bias;
  kernels::dispatch(op, out.device(),
                    kernels::Gemm{.dtype = out.dtype(),
                                  .batch = batch.empty() ? 1 : out.size(-3),
                                  .m = a.rows(),
                                  .n = b.columns(),
                                  .k = a.columns(),
                                  .a = as_matrix(a),
                                  .b = as_matrix(b),
                                  .bias = data(dense_bias),
                                  .out = data(out),
                                  .groups = batch.size() == 2 ? batch[0] : 1,
                                  .interleaved = interleaved,
                                  .tf32 = thread_modes.tf32});
  return out;
}

Tensor product(const char* op, const Factor& a, const Factor& b, const Tensor& bias = {},
               bool interleaved = false);

/// Hands a * b to an input as its gradient, where it can straight into the f32 or f64 array that collects it.
/// Returns the sums of the rows of `a`, if `with_sums` and that came for free.
Tensor give_product(GradContext& ctx, int input, const char* op, Factor a, Factor b, bool interleaved,
                    bool with_sums = false) {
  Tensor sums;
  const auto write = [&](const Deposit& deposit) {
    const Tensor& out = deposit.buffer;
    if (with_sums && kernels::Gemm::gives_row_sums(out.device()) && a.tensor.is_contiguous())
      sums = allocate(op, a.rows(), out.dtype(), out.device());
    kernels::dispatch(op, out.device(),
                      kernels::Gemm{.dtype = a.tensor.dtype(),
                                    .m = a.rows(),
                                    .n = b.columns(),
                                    .k = a.columns(),
                                    .a = as_matrix(a),
                                    .b = as_matrix(b),
                                    .out = data(out),
                                    .accumulate = deposit.accumulate,
                                    .alpha = deposit.factor,
                                    .weight = deposit.weight,
                                    .wide_out = true,
                                    .row_sums = data(sums),
                                    .tf32 = thread_modes.tf32});
  };
  const bool is_plain = a.tensor.dim() == 2 && a.tensor.numel() > 0 && b.tensor.numel() > 0;
  if (!is_plain || !ctx.deposit(input, std::cref(write))) ctx.give(input, product(op, a, b, {}, interleaved));
  return sums;
}

/// Transposes are flags rather than views, so that each gradient comes out in its input's own layout.
Tensor product(const char* op, const Factor& a, const Factor& b, const Tensor& bias, bool interleaved) {
  return record(op, multiply(op, a, b, bias, interleaved), {a.tensor, b.tensor, bias},
                {{b.tensor, kFor<0>}, {a.tensor, kFor<1>}},
                [op, flip_a = a.transposed, flip_b = b.transposed, interleaved_a = is_interleaved(a.tensor),
                 interleaved_b = is_interleaved(b.tensor)](GradContext& ctx) {
                  const Tensor& g = ctx.grad();
                  if (ctx.needs(0)) {
                    flip_a ? give_product(ctx, 0, op, {ctx.saved(0), flip_b}, {g, true}, interleaved_a)
                           : give_product(ctx, 0, op, {g}, {ctx.saved(0), !flip_b}, interleaved_a);
                  }
                  Tensor sums;
                  if (ctx.needs(1)) {
                    sums = flip_b ? give_product(ctx, 1, op, {g, true}, {ctx.saved(1), flip_a}, interleaved_b,
                                                 ctx.needs(2))
                                  : give_product(ctx, 1, op, {ctx.saved(1), !flip_a}, {g}, interleaved_b);
                  }
                  ctx.give(2, sums.defined() ? sums : g);
                });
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

/// Where a product takes no groups, they are merged with the heads, which may copy an operand.
Tensor head_product(const char* op, const Factor& a, const Factor& b, bool interleaved) {
  if (kernels::Gemm::takes_groups(a.tensor.device())) return product(op, a, b, {}, interleaved);
  return product(op, {a.tensor.flatten(0, 1), a.transposed}, {b.tensor.flatten(0, 1), b.transposed})
      .view({a.tensor.size(0), a.tensor.size(1), a.rows(), b.columns()});
}

}  // namespace

Tensor detail::heads_times_transposed(const char* op, const Tensor& a, const Tensor& b) {
  return head_product(op, {a}, {b, true}, false);
}

Tensor detail::heads_times(const char* op, const Tensor& a, const Tensor& b, const Tensor& like) {
  return head_product(op, {a}, {b}, is_interleaved(like));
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
  if (x.dim() == 0 || weight.dim() != 2 || x.size(-1) != weight.size(1)) {
    fail("linear: cannot apply a weight of ", weight.shape(), " to ", x.shape(),
         "; they must be [out, in] and [..., in]");
  }
  check_shape("linear", "the bias", bias, weight.size(0));
  const Tensor input = autocast_narrow(x);
  const Tensor matrix = autocast_narrow(weight);
  const Tensor shift = autocast_narrow(bias);
  check_floating("linear", input);
  check_same_dtype_and_device("linear", input, matrix);
  check_same_dtype_and_device("linear", input, shift);
  return rows_times("linear", input, {matrix, true}, shift);
}

}  // namespace lockstep
