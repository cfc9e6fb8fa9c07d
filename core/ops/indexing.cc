// Every indexing op is a gather with a broadcast index. Gather and scatter-add are each other's gradient.
// An embedding moves whole rows, so its gradient can sort the indices once for all columns.

#include <algorithm>

#include <lockstep/core/autograd/node.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/indexing.h>
#include <lockstep/core/ops/indexing.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/for_each.h>
#include <lockstep/kernels/calls/embedding.h>
#include <lockstep/kernels/calls/indexing.h>

namespace lockstep {

using namespace detail;

namespace {

Tensor as_indices(const char* op, const Tensor& index) {
  if (index.dtype() != DType::I64 && index.dtype() != DType::I32)
    fail(op, ": indices must be i64 or i32, got ", index.dtype(), "; convert them with to()");
  return index.to(DType::I64);
}

kernels::IndexedDim indexed_dim(const char* op, const Tensor& x, int dim) {
  return {.size = x.shape()[dim],
          .stride = x.strides()[dim],
          .op = op,
          .fault = kernels::runtime(x.device()).fault()};
}

/// The transpose of a gather, added to `sums`, which is in the source's compute type.
void scatter_into(const char* op, const Tensor& sums, int dim, const Tensor& index, const Tensor& source) {
  if (source.numel() == 0) return;
  Shape lines = source.shape();
  lines[dim] = 1;
  const int64_t parts =
      kernels::ScatterAdd::parts_per_line(source.device(), lines.numel(), sums.shape()[dim]);
  for_each(op, source.device(), lines.numel() * parts,
           kernels::ScatterAdd{.out = data(sums),
                               .source = data(source),
                               .source_dtype = source.dtype(),
                               .indices = data<int64_t>(index),
                               .dim = indexed_dim(op, sums, dim),
                               .length = source.shape()[dim],
                               .index_stride = index.strides()[dim],
                               .source_stride = source.strides()[dim],
                               .parts = parts,
                               .lines = {lines, {&index.strides(), &source.strides(), &sums.strides()}}});
  kernels::raise_known_fault(source.device());
}

Tensor scatter_add(const char* op, const Shape& shape, int dim, const Tensor& index, const Tensor& source) {
  const Tensor sums =
      zeros(shape, {.dtype = kernels::compute_dtype(source.dtype()), .device = source.device()});
  scatter_into(op, sums, dim, index, source);
  return record(op, sums, {source}, {index},
                [op, dim](GradContext& ctx) { ctx.give(0, gather(op, ctx.grad(), dim, ctx.saved(0))); });
}

Tensor select_along(const char* op, const Tensor& x, int dim, const Tensor& index) {
  Shape along = x.shape();
  std::ranges::fill(along, 1);
  Shape shape = x.shape();
  along[dim] = shape[dim] = index.numel();
  return gather(op, x, dim, as_indices(op, index).reshape(along).expand(shape));
}

/// Sums grad[..., width] into the rows that `indices` name, leaving out row `padding`.
void sum_rows(const Deposit& into, const Tensor& grad, const Tensor& indices, int64_t padding) {
  if (grad.numel() == 0) {
    if (!into.accumulate) into.buffer.zero_();
    return;
  }
  const Tensor g = grad.detach().contiguous();
  const Tensor flat = as_indices("embedding", indices).contiguous();
  kernels::dispatch("embedding", g.device(),
                    kernels::EmbeddingGrad{.dtype = g.dtype(),
                                           .count = flat.numel(),
                                           .width = into.buffer.size(1),
                                           .rows = indexed_dim("embedding", into.buffer, 0),
                                           .padding = padding,
                                           .indices = data<int64_t>(flat),
                                           .dy = data(g),
                                           .out = data(into.buffer),
                                           .accumulate = into.accumulate,
                                           .alpha = into.factor,
                                           .weight = into.weight});
}

Tensor embedding_gradient(const Tensor& g, const Tensor& indices, const Shape& shape, int64_t padding) {
  const Tensor sums = allocate("embedding", shape, kernels::compute_dtype(g.dtype()), g.device());
  sum_rows({.buffer = sums, .accumulate = false, .factor = 1}, g, indices, padding);
  return record("embedding", sums, {g}, {indices}, [padding](GradContext& ctx) {
    ctx.give(0, where((ctx.saved(0) == padding).unsqueeze(-1), 0, embedding(ctx.saved(0), ctx.grad())));
  });
}

}  // namespace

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
    ctx.give(0, scatter_add(op, ctx.input_shape(0), dim, ctx.saved(0), ctx.grad()));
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
  const int64_t padding = padding_idx ? (*padding_idx + rows) % rows : -1;
  return record("embedding", out, {weight}, {indices}, [padding](GradContext& ctx) {
    const auto write = [&](const Deposit& deposit) { sum_rows(deposit, ctx.grad(), ctx.saved(0), padding); };
    if (ctx.deposit(0, std::cref(write))) return;
    ctx.give(0, embedding_gradient(ctx.grad(), ctx.saved(0), ctx.input_shape(0), padding));
  });
}

}  // namespace lockstep
