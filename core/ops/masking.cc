#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/masking.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/tensor/checks.h>

namespace lockstep {

using namespace detail;

namespace {

/// Each element's column minus its row.
Tensor diagonals(const char* op, const Tensor& x) {
  if (x.dim() < 2) fail(op, ": needs at least 2 dimensions, got ", x.shape());
  const TensorOptions there = {.device = x.device()};
  return arange(0, x.size(-1), 1, there) - arange(0, x.size(-2), 1, there).unsqueeze(1);
}

}  // namespace

Tensor masked_fill(const Tensor& x, const Tensor& mask, const TensorOrScalar& value) {
  const char* op = "masked_fill";
  if (mask.dtype() != DType::Bool) fail(op, ": the mask must be bool, got ", mask.dtype());
  if (!broadcasts_to(mask.shape(), x.shape()))
    fail(op, ": cannot broadcast ", mask.shape(), " to ", x.shape());
  if (!value.is_scalar() && value.tensor().dim() != 0)
    fail(op, ": the value has shape ", value.tensor().shape(), "; use where()");
  const TensorOrScalar fill = saturated(op, value, x.dtype());
  if (!fill.is_scalar()) return where(mask, fill.tensor().to(x.dtype()), x);
  // A number of a wider kind would promote `x`.
  const bool fits = category(fill.dtype()) <= category(x.dtype());
  return where(mask, fits ? fill : full({}, fill, {.dtype = x.dtype(), .device = x.device()}), x);
}

Tensor tril(const Tensor& x, int64_t diagonal) { return where(diagonals("tril", x) <= diagonal, x, false); }
Tensor triu(const Tensor& x, int64_t diagonal) { return where(diagonals("triu", x) >= diagonal, x, false); }

}  // namespace lockstep
