#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/tensor/checks.h>

namespace lockstep::detail {

Tensor widened(const char* op, const Tensor& x) {
  check_floating(op, x);
  return x.to(kernels::compute_dtype(x.dtype()));
}

Tensor div_or_zero(const Tensor& a, const Tensor& b) {
  const Tensor y = map<formula::DivOrZero>("div", {a, b});
  return record("div", y, {a, b}, {b, {y, kFor<1>}}, [](Backward& pass) {
    const Tensor share = div_or_zero(pass.grad(), pass.saved(0));
    pass.give(0, share);
    if (pass.needs(1)) pass.give(1, -share * pass.saved(1));
  });
}

Tensor gated(const Tensor& x, const Tensor& gate, double slope) {
  // The gate is an input so that a second derivative by it is zero instead of "unused".
  return record("relu", map<formula::Gate>("relu", {x, gate, slope}, x.dtype()), {x, gate}, {{gate, kFor<0>}},
                [slope](Backward& pass) {
                  if (pass.needs(0)) pass.give(0, gated(pass.grad(), pass.saved(0), slope));
                });
}

Tensor scaled_product(const Tensor& a, const Tensor& b, double factor, DType dtype) {
  const Tensor y = allocate("mul", try_broadcast(a.shape(), b.shape()).value_or(Shape()), dtype, a.device());
  map_into<formula::Product>("mul", y, {a, b, factor}, promote(a.dtype(), b.dtype()));
  return record("mul", y, {a, b}, {{b, kFor<0>}, {a, kFor<1>}}, [factor](Backward& pass) {
    for (const int i : {0, 1}) {
      if (!pass.needs(i)) continue;
      const Tensor other = pass.saved(i);
      pass.give(i, scaled_product(pass.grad(), other, factor, promote(pass.grad().dtype(), other.dtype())));
    }
  });
}

Tensor mul_add(const Tensor& a, const Tensor& b, const Tensor& c, DType dtype) {
  return record("mul_add", map<formula::MulAdd>("mul_add", {a, b, c}, dtype), {a, b, c},
                {{b, kFor<0>}, {a, kFor<1>}}, [](Backward& pass) {
                  for (const int i : {0, 1}) {
                    if (pass.needs(i)) pass.give(i, pass.grad() * pass.saved(i));
                  }
                  pass.give(2, pass.grad());
                });
}

}  // namespace lockstep::detail
