#include <lockstep/core/attention.h>
#include <lockstep/core/autograd/node.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/layout.h>
#include <lockstep/kernels/calls/rotary.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep {

using namespace detail;

namespace {

constexpr const char* kRotary = "rotary_embedding";

/// The first (`which` 0) or the second members of all pairs.
Tensor pair_members(const Tensor& x, int which, int64_t pairs, bool interleaved) {
  return widened(kRotary, interleaved ? x.slice(-1, which, 2 * pairs, 2)
                                      : x.slice(-1, which * pairs, (which + 1) * pairs));
}

/// `cos` and `sin` are contiguous and in the compute type. The gradient of x is the opposite rotation.
Tensor rotated(const Tensor& given, const Tensor& cos, const Tensor& sin, bool interleaved, bool backwards) {
  const int last = given.dim() - 1;
  const Tensor x = given.strides()[last] == 1 ? given : given.contiguous();
  const Tensor y = allocate_in_order_of(kRotary, x, x.shape(), x.dtype());
  if (x.numel() > 0) {
    const Shape angles = broadcast_strides(cos, join(part(x.shape(), 0, last), cos.size(-1)));
    kernels::dispatch(
        kRotary, x.device(),
        kernels::Rotary{.dtype = x.dtype(),
                        .width = x.size(-1),
                        .pairs = cos.size(-1),
                        .interleaved = interleaved,
                        .backwards = backwards,
                        .x = data(x),
                        .cos = data(cos),
                        .sin = data(sin),
                        .y = data(y),
                        .rows = {part(x.shape(), 0, last), {&x.strides(), &y.strides(), &angles}}});
  }
  return record(
      kRotary, y, {x, cos, sin}, {cos, sin, {x, kFor<1, 2>}}, [interleaved, backwards](GradContext& ctx) {
        if (ctx.needs(0))
          ctx.give(0, rotated(ctx.grad(), ctx.saved(0), ctx.saved(1), interleaved, !backwards));
        if (!ctx.needs(1) && !ctx.needs(2)) return;
        const auto members = [&](const Tensor& of) {
          const int64_t pairs = ctx.saved(0).size(-1);
          return std::pair(pair_members(of, 0, pairs, interleaved), pair_members(of, 1, pairs, interleaved));
        };
        const auto [a, b] = members(ctx.saved(2));
        const auto [da, db] = members(ctx.grad());
        ctx.give(1, da * a + db * b);
        ctx.give(2, backwards ? da * b - db * a : db * a - da * b);
      });
}

}  // namespace

Tensor rotary_embedding(const Tensor& x, const Tensor& cos, const Tensor& sin,
                        const RotaryEmbeddingOptions& options) {
  for (const Tensor* each : {&x, &cos, &sin}) {
    check_floating(kRotary, *each);
    check_same_device(kRotary, x, *each);
  }
  if (x.dim() == 0 || cos.dim() == 0 || cos.shape() != sin.shape() || x.size(-1) % 2 != 0 ||
      2 * cos.size(-1) > x.size(-1) ||
      !broadcasts_to(part(cos.shape(), 0, cos.dim() - 1), part(x.shape(), 0, x.dim() - 1))) {
    fail(kRotary, ": cannot rotate ", x.shape(), " by a cos of ", cos.shape(), " and a sin of ", sin.shape(),
         "; for x[..., E] with an even E, both must be [..., R] with one angle per pair, so R is at most E / "
         "2");
  }
  const auto as_table = [&](const Tensor& angles) {
    return angles.to(kernels::compute_dtype(x.dtype())).contiguous();
  };
  return rotated(x, as_table(cos), as_table(sin), options.interleaved, false);
}

}  // namespace lockstep
