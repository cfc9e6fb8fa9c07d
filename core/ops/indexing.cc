// Every indexing op is a gather with a broadcast index. Gather and scatter-add are each other's gradient.

#include <algorithm>

#include <lockstep/core/autograd/node.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/indexing.h>
#include <lockstep/core/ops/indexing.h>
#include <lockstep/core/ops/scatter.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/for_each.h>
#include <lockstep/kernels/calls/embedding.h>
#include <lockstep/kernels/calls/indexing.h>

namespace lockstep {

using namespace detail;

namespace {

Tensor select_along(const char* op, const Tensor& x, int dim, const Tensor& index) {
  Shape along = x.shape();
  std::ranges::fill(along, 1);
  Shape shape = x.shape();
  along[dim] = shape[dim] = index.numel();
  return gather(op, x, dim, as_indices(op, index).reshape(along).expand(shape));
}

Tensor embedding_gradient(const Tensor& g, const Tensor& indices, const Shape& shape, int64_t padding) {
  const Tensor sums = allocate("embedding", shape, kernels::compute_dtype(g.dtype()), g.device());
  sum_rows("embedding", {.buffer = sums, .accumulate = false, .factor = 1}, g, indices, padding);
  return record("embedding", sums, {g}, {indices}, [padding](GradContext& ctx) {
    ctx.give(0, where((ctx.saved(0) == padding).unsqueeze(-1), 0, embedding(ctx.saved(0), ctx.grad())));
  });
}

}  // namespace

Tensor detail::as_indices(const char* op, const Tensor& index) {
  if (index.dtype() != DType::I64 && index.dtype() != DType::I32)
    fail(op, ": indices must be i64 or i32, got ", index.dtype(), "; convert them with to()");
  return index.to(DType::I64);
}

Tensor detail::scattered_sums(const char* op, const Shape& shape, int dim, const Tensor& index,
                              const Tensor& source) {
  const Tensor sums =
      zeros(shape, {.dtype = kernels::compute_dtype(source.dtype()), .device = source.device()});
  scatter_into(op, sums, dim, index, source);
  return record(op, sums, {source}, {index},
                [op, dim](GradContext& ctx) { ctx.give(0, gather(op, ctx.grad(), dim, ctx.saved(0))); });
}

Tensor detail::gather(const char* op, const Tensor& x, int dim, const Tensor& index) {
  const Tensor indices = as_indices(op, index);
  check_same_device(op, x, index);
  dim = wrap_dim(op, dim, x.shape());
  bool fits = index.dim() == x.dim() && x.dim() > 0;
  for (int d = 0; fits && d < x.dim(); ++d) fits = d == dim || index.size(d) <= x.size(d);
  if (!fits)
    fail(op, ": an index of shape ", index.shape(), " does not fit ", x.shape(),
         "; it needs as many dimensions, and none larger except dimension ", dim);

  const Tensor out = allocate(op, index.shape(), x.dtype(), x.device());
  Shape strides = x.strides();
  strides[dim] = 0;
  for_each(op, x.device(), out.numel(),
           kernels::Gather{.out = data(out),
                           .source = data(x),
                           .indices = data<int64_t>(indices),
                           .element_bytes = element_size(x.dtype()),
                           .dim = indexed_dim(op, x, dim),
                           .walk = {out.shape(), {&indices.strides(), &strides}}});
  kernels::raise_known_fault(x.device());
  return record(op, out, {x}, {indices}, [op, dim](GradContext& ctx) {
    // The gathers from one tensor share one array, so that a loop of them has a linear backward.
    if (const Tensor sums = ctx.collected(0); sums.defined())
      return scatter_into(op, sums, dim, ctx.saved(0), ctx.grad());
    ctx.give(0, scattered_sums(op, ctx.input_shape(0), dim, ctx.saved(0), ctx.grad()));
  });
}

Tensor Tensor::gather(int dim, const Tensor& index) const {
  return detail::gather("gather", *this, dim, index);
}

Tensor Tensor::index_select(int dim, const Tensor& index) const {
  if (this->dim() == 0 || index.dim() > 1)
    fail("index_select: needs a tensor with dimensions and a 1-D index, got ", shape(), " and ",
         index.shape());
  return select_along("index_select", *this, wrap_dim("index_select", dim, this->shape()), index);
}

Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<int64_t> padding_idx) {
  if (weight.dim() != 2) fail("embedding: the weight must be [rows, width], got ", weight.shape());
  const int64_t rows = weight.size(0);
  if (padding_idx && (*padding_idx < -rows || *padding_idx >= rows))
    fail("embedding: padding_idx ", *padding_idx, " is out of range for ", rows, " rows");
  const Tensor out =
      select_along("embedding", weight.detach(), 0, indices).view(join(indices.shape(), weight.size(1)));
  const int64_t padding = padding_idx ? (*padding_idx + rows) % rows : kernels::EmbeddingGrad::kNoPadding;
  return record("embedding", out, {weight}, {indices}, [padding](GradContext& ctx) {
    const auto write = [&](const Deposit& deposit) {
      sum_rows("embedding", deposit, ctx.grad(), ctx.saved(0), padding);
    };
    if (ctx.deposit(0, std::cref(write))) return;
    ctx.give(0, embedding_gradient(ctx.grad(), ctx.saved(0), ctx.input_shape(0), padding));
  });
}

}  // namespace lockstep
