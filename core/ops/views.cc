// A view is another shape, strides and offset on the same storage, so making one launches nothing. Its
// gradient is the opposite view of the incoming gradient.
//
// Slices need more care. If each of T slices gave a gradient of the whole tensor's size, zero but for its
// part, a loop over them would cost T * T. So all slices of a tensor add to views of one array.

#include <algorithm>

#include <lockstep/core/autograd/node.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/joining.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/layout.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/kernels/math/walk.h>

namespace lockstep {

using namespace detail;

namespace {

/// `requested` with its -1 worked out.
Shape resolve(const char* op, const Tensor& x, const Shape& requested) {
  Shape shape = requested;
  int64_t* unknown = std::ranges::find(shape, -1);
  if (unknown != shape.end()) *unknown = 1;
  check_sizes(op, shape);
  const int64_t known = shape.numel();
  if (unknown != shape.end() && known > 0) *unknown = x.numel() / known;
  if (shape.numel() != x.numel() || (unknown != shape.end() && known == 0)) {
    fail(op, ": cannot give ", x.shape(), " the shape ", requested, "; it has ", x.numel(), " elements");
  }
  return shape;
}

/// A view exists if no new dimension straddles two runs of evenly spaced elements.
std::optional<Shape> view_strides(const Tensor& x, const Shape& shape) {
  Shape strides = kernels::contiguous_strides(shape);
  if (x.is_contiguous()) return strides;
  const kernels::Walk<1> runs(x.shape(), {&x.strides()});
  int run = 0;
  int64_t used = 1;
  for (int d = shape.size() - 1; d >= 0; --d) {
    if (used == runs.sizes[run] && shape[d] != 1) {
      ++run;
      used = 1;
    }
    strides[d] = runs.strides[0][run] * used;
    used *= shape[d];
    if (runs.sizes[run] % used != 0) return std::nullopt;
  }
  return strides;
}

Tensor reshaped(const Tensor& x, const Shape& shape, const Shape& strides) {
  return record_same_elements("view", make_view(x, shape, strides), x);
}

struct Range {
  int dim;
  int64_t start;
  int64_t count;
  int64_t step;

  Tensor of(const Tensor& x) const {
    Shape shape = x.shape();
    Shape strides = x.strides();
    shape[dim] = count;
    if (count > 1) strides[dim] *= step;
    return make_view(x, shape, strides, start * x.strides()[dim]);
  }
};

/// The slices of one tensor add their gradients to one array, so a loop over x[t] has a linear backward.
Tensor sliced(const Tensor& x, const Range& range) {
  return record("slice", range.of(x), {x}, {}, [range](GradContext& ctx) {
    ctx.give_to_view(0, ctx.grad(), [range](const Tensor& whole) { return sliced(whole, range); });
  });
}

/// Cuts `dim` into `count` pieces of `length`, of which the last may be shorter. With `drop_dim`, they lose
/// it.
std::vector<Tensor> pieces(const char* op, const Tensor& x, int dim, int64_t count, int64_t length,
                           bool drop_dim) {
  const auto range = [=, size = x.shape()[dim]](int64_t i) {
    return Range{dim, i * length, std::min(length, size - i * length), 1};
  };
  const auto without_dim = [dim](const Shape& all) {
    return join(part(all, 0, dim), part(all, dim + 1, all.size()));
  };
  std::vector<Tensor> outputs;
  for (int64_t i = 0; i < count; ++i) {
    const Tensor piece = range(i).of(x);
    outputs.push_back(drop_dim ? make_view(piece, without_dim(piece.shape()), without_dim(piece.strides()))
                               : piece);
  }
  record_outputs(op, outputs, x,
                 [=, zero = TensorOptions{.dtype = x.dtype(), .device = x.device()}](GradContext& ctx) {
                   std::vector<Tensor> gradients;
                   Shape shape = ctx.input_shape(0);
                   for (int64_t i = 0; i < count; ++i) {
                     shape[dim] = range(i).count;
                     const Tensor g = ctx.grad(i);
                     gradients.push_back(!g.defined() ? zeros(shape, zero) : drop_dim ? g.unsqueeze(dim) : g);
                   }
                   // Attention writes the gradients of a packed q, k and v side by side.
                   const Tensor whole = thread_modes.grad ? Tensor() : joined_view(gradients, dim);
                   ctx.give(0, whole.defined() ? whole : cat(gradients, dim));
                 });
  return outputs;
}

int existing_dim(const char* op, const Tensor& x, int dim) {
  if (x.dim() == 0) fail(op, ": a 0-d tensor has no dimensions; use item() to read it");
  return wrap_dim(op, dim, x.shape());
}

}  // namespace

Tensor Tensor::view(const Shape& shape) const {
  const Shape resolved = resolve("view", *this, shape);
  const std::optional<Shape> new_strides = view_strides(*this, resolved);
  if (!new_strides)
    fail("view: ", this->shape(), " with strides ", strides(), " cannot be seen as ", shape,
         " without a copy; use reshape()");
  return reshaped(*this, resolved, *new_strides);
}

Tensor Tensor::reshape(const Shape& shape) const {
  const Shape resolved = resolve("reshape", *this, shape);
  const std::optional<Shape> new_strides = view_strides(*this, resolved);
  return new_strides ? reshaped(*this, resolved, *new_strides) : contiguous().view(resolved);
}

Tensor Tensor::flatten(int start_dim, int end_dim) const {
  const int first = wrap_dim("flatten", start_dim, shape());
  const int end = wrap_dim("flatten", end_dim, shape()) + 1;
  if (first >= end) fail("flatten: start_dim ", start_dim, " comes after end_dim ", end_dim, " in ", shape());
  if (dim() == 0) return view({1});
  return reshape(
      join(join(part(shape(), 0, first), part(shape(), first, end).numel()), part(shape(), end, dim())));
}

Tensor Tensor::permute(const Dims& dims) const {
  if (dims.size() != dim()) fail("permute: ", dims, " must list each dimension of ", shape(), " once");
  Shape new_shape;
  Shape new_strides;
  Dims inverse = dims;
  std::ranges::fill(inverse, -1);
  for (int d = 0; d < dim(); ++d) {
    const int from = wrap_dim("permute", dims[d], shape());
    if (inverse[from] >= 0) fail("permute: ", dims, " must list each dimension of ", shape(), " once");
    inverse[from] = d;
    new_shape.push_back(shape()[from]);
    new_strides.push_back(strides()[from]);
  }
  return record("permute", make_view(*this, new_shape, new_strides), {*this}, {},
                [inverse](GradContext& ctx) { ctx.give(0, ctx.grad().permute(inverse)); });
}

Tensor Tensor::transpose(int dim0, int dim1) const {
  Dims dims;
  for (int d = 0; d < dim(); ++d) dims.push_back(d);
  std::swap(dims[wrap_dim("transpose", dim0, shape())], dims[wrap_dim("transpose", dim1, shape())]);
  return permute(dims);
}

Tensor Tensor::expand(const Shape& shape) const {
  Shape target = shape;
  const int added = shape.size() - dim();
  for (int d = 0; added >= 0 && d < dim(); ++d) {
    if (target[added + d] == -1) target[added + d] = this->shape()[d];
  }
  check_sizes("expand", target);
  if (!broadcasts_to(this->shape(), target))
    fail("expand: cannot expand ", this->shape(), " to ", shape, "; only sizes of 1 can grow");
  return record("expand", make_view(*this, target, broadcast_strides(*this, target)), {*this}, {},
                [](GradContext& ctx) { ctx.give(0, ctx.grad()); });
}

Tensor Tensor::squeeze(std::optional<int> dim) const {
  const int only = dim ? wrap_dim("squeeze", *dim, this->shape()) : -1;
  Shape kept;
  for (int d = 0; d < this->dim(); ++d) {
    if (shape()[d] != 1 || (dim && d != only)) kept.push_back(shape()[d]);
  }
  return view(kept);
}

Tensor Tensor::unsqueeze(int dim) const {
  const int at = wrap_dim("unsqueeze", dim, this->shape(), 1);
  return view(join(join(part(shape(), 0, at), 1), part(shape(), at, this->dim())));
}

Tensor Tensor::slice(int dim, int64_t start, int64_t end, int64_t step) const {
  const int d = existing_dim("slice", *this, dim);
  if (step < 1) fail("slice: the step must be positive, got ", step);
  const int64_t size = shape()[d];
  const auto bound = [size](int64_t position) {
    return std::clamp(position < 0 ? position + size : position, int64_t{0}, size);
  };
  const int64_t length = bound(end) - bound(start);
  return sliced(*this, {d, bound(start), length > 0 ? (length - 1) / step + 1 : 0, step});
}

Tensor Tensor::select(int dim, int64_t index) const {
  const int d = existing_dim("select", *this, dim);
  const int64_t size = shape()[d];
  if (index < -size || index >= size)
    fail("select: index ", index, " is out of range for dimension ", d, " of ", shape());
  return sliced(*this, {d, index < 0 ? index + size : index, 1, 1}).squeeze(d);
}

std::vector<Tensor> Tensor::split(int64_t split_size, int dim) const {
  const int d = existing_dim("split", *this, dim);
  if (split_size < 1) fail("split: the size must be positive, got ", split_size);
  return pieces("split", *this, d, std::max<int64_t>(shape()[d] - 1, 0) / split_size + 1, split_size, false);
}

std::vector<Tensor> Tensor::unbind(int dim) const {
  const int d = existing_dim("unbind", *this, dim);
  return pieces("unbind", *this, d, shape()[d], 1, true);
}

std::vector<Tensor> Tensor::chunk(int64_t chunks, int dim) const {
  const int64_t length = shape()[existing_dim("chunk", *this, dim)];
  if (chunks < 1) fail("chunk: the number of chunks must be positive, got ", chunks);
  return length == 0 ? std::vector(chunks, split(1, dim).front()) : split((length - 1) / chunks + 1, dim);
}

}  // namespace lockstep
