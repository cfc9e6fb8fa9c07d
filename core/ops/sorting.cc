// The kernels find positions. The values are a gather by those, and get their gradient from it.

#include <lockstep/core/ops/indexing.h>
#include <lockstep/core/sorting.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/reduce.h>
#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/kernels/calls/sort.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep {

using namespace detail;

namespace {

/// Of the first `kept` along `dim`, or of all.
Tensor sorted_positions(const char* op, const Tensor& x, int given_dim, bool descending,
                        std::optional<int64_t> kept = {}) {
  const int dim = wrap_dim(op, given_dim, x.shape());
  const Tensor lines = (x.dim() == 0 ? x.detach().view({1}) : x.detach().transpose(dim, -1)).contiguous();
  const int64_t length = lines.size(-1);
  if (kept && (*kept < 0 || *kept > length))
    fail(op, ": k must be from 0 to ", length, " for dimension ", dim, " of ", x.shape(), ", got ", *kept);
  const Shape leading = part(lines.shape(), 0, lines.dim() - 1);
  const Tensor indices = allocate(op, join(leading, kept.value_or(length)), DType::I64, x.device());
  if (indices.numel() > 0) {
    kernels::dispatch(op, x.device(),
                      kernels::Sort{x.dtype(), leading.numel(), length, indices.size(-1), descending,
                                    data(lines), data<int64_t>(indices)});
  }
  return x.dim() == 0 && indices.numel() == 1 ? indices.view({}) : indices.transpose(dim, -1).contiguous();
}

ValuesAndIndices with_values(const char* op, const Tensor& x, int dim, const Tensor& indices) {
  if (x.dim() > 0) return {gather(op, x, dim, indices), indices};
  return {gather(op, x.view({1}), 0, indices.flatten()).view(indices.shape()), indices};
}

ValuesAndIndices first_extreme(const char* op, kernels::Reduce::Op kind, const Tensor& x, int dim,
                               bool keepdim) {
  const ValuesAndIndices kept =
      with_values(op, x, dim, reduce(op, kind, x, Axes(op, x.shape(), dim), true, DType::I64));
  return keepdim ? kept : ValuesAndIndices{kept.values.squeeze(dim), kept.indices.squeeze(dim)};
}

}  // namespace

ValuesAndIndices sort(const Tensor& x, int dim, const SortOptions& options) {
  return with_values("sort", x, dim, sorted_positions("sort", x, dim, options.descending));
}

Tensor argsort(const Tensor& x, int dim, const SortOptions& options) {
  return sorted_positions("argsort", x, dim, options.descending);
}

ValuesAndIndices topk(const Tensor& x, int64_t k, int dim, const TopkOptions& options) {
  return with_values("topk", x, dim, sorted_positions("topk", x, dim, options.largest, k));
}

ValuesAndIndices Tensor::max(int dim, bool keepdim) const {
  return first_extreme("max", kernels::Reduce::Op::ArgMax, *this, dim, keepdim);
}
ValuesAndIndices Tensor::min(int dim, bool keepdim) const {
  return first_extreme("min", kernels::Reduce::Op::ArgMin, *this, dim, keepdim);
}

}  // namespace lockstep
