// Writing by index, and finding the indices of a mask. All of it comes down to the sums of a gather's
// gradient.

#include <algorithm>

#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/indexing.h>
#include <lockstep/core/joining.h>
#include <lockstep/core/ops/indexing.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/scans.h>
#include <lockstep/core/sorting.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep {

using namespace detail;

namespace {

/// The part of the source that `index` covers, once all three have been checked.
Tensor covered_source(const char* op, const Tensor& x, int dim, const Tensor& index, const Tensor& source) {
  check_same_device(op, x, index);
  check_same_dtype_and_device(op, x, source);
  bool fits = x.dim() > 0 && index.dim() == x.dim() && source.dim() == x.dim();
  for (int d = 0; fits && d < x.dim(); ++d)
    fits = index.size(d) <= source.size(d) && (d == dim || index.size(d) <= x.size(d));
  if (!fits) {
    fail(op, ": an index of ", index.shape(), " does not fit a tensor of ", x.shape(), " and a source of ",
         source.shape(), "; it must be no larger than the source, nor than the tensor except in dimension ",
         dim);
  }
  Tensor covered = source;
  for (int d = 0; d < x.dim(); ++d)
    covered = index.size(d) < source.size(d) ? covered.slice(d, 0, index.size(d)) : covered;
  return covered;
}

Tensor with_sums(const char* op, const Tensor& x, int dim, const Tensor& index, const Tensor& source) {
  return (x + scattered_sums(op, x.shape(), dim, as_indices(op, index), source)).to(x.dtype());
}

/// The positions in the flattened mask that are true.
Tensor true_positions(const char* op, const Tensor& mask) {
  kernels::refuse_read_in_capture(op, mask.device());
  const Tensor flat = mask.flatten();
  const TensorOptions there{.dtype = DType::I64, .device = mask.device()};
  if (flat.numel() == 0) return empty(0, there);
  const Tensor counts = cumsum(flat, 0);
  const auto count = counts[-1].item<int64_t>();
  // The others go to a place of their own in front. Sums of doubles are exact here, and parallel on a GPU.
  const Tensor positions = arange(0, flat.numel(), 1, there).to(DType::F64);
  return scattered_sums(op, count + 1, 0, counts * flat, positions).slice(0, 1).to(DType::I64);
}

}  // namespace

Tensor scatter_add(const Tensor& x, int given_dim, const Tensor& index, const Tensor& source) {
  const char* op = "scatter_add";
  const int dim = wrap_dim(op, given_dim, x.shape());
  return with_sums(op, x, dim, index, covered_source(op, x, dim, index, source));
}

Tensor scatter(const Tensor& x, int given_dim, const Tensor& index, const TensorOrScalar& source) {
  const char* op = "scatter";
  const int dim = wrap_dim(op, given_dim, x.shape());
  if (source.is_scalar()) check_fits(op, source, x.dtype());
  const TensorOptions like_x{.dtype = x.dtype(), .device = x.device()};
  const Tensor value = source.is_scalar() ? full({}, source, like_x) : Tensor();
  const Tensor values =
      covered_source(op, x, dim, index, value.defined() ? value.expand(index.shape()) : source.tensor());
  const Tensor indices = as_indices(op, index);
  const Tensor is_written =
      scattered_sums(op, x.shape(), dim, indices, ones({}, {.device = x.device()}).expand(index.shape())) > 0;
  if (value.defined()) return where(is_written, value, x);
  // After a stable sort, the writer that wins is the last of its run. The others add 0.
  const auto [places, order] = sort(indices, dim);
  const Tensor next = cat({places.slice(dim, 1), full_like(places.slice(dim, 0, 1), -1)}, dim);
  const Tensor is_last = places != next;
  const Tensor winners = where(is_last, gather(op, values, dim, order), false);
  return where(is_written, scattered_sums(op, x.shape(), dim, places, winners).to(x.dtype()), x);
}

Tensor index_add(const Tensor& x, int given_dim, const Tensor& index, const Tensor& source,
                 const IndexAddOptions& options) {
  const char* op = "index_add";
  const int dim = wrap_dim(op, given_dim, x.shape());
  if (x.dim() == 0 || index.dim() > 1)
    fail(op, ": needs a tensor with dimensions and a 1-D index, got ", x.shape(), " and ", index.shape());
  Shape shape = x.shape();
  Shape along = shape;
  std::ranges::fill(along, 1);
  along[dim] = shape[dim] = index.numel();
  check_shape(op, "the source", source, shape);
  check_same_device(op, x, index);
  check_same_dtype_and_device(op, x, source);
  if (!is_floating_point(x.dtype()) && options.alpha != std::floor(options.alpha))
    fail(op, ": alpha must be whole for ", x.dtype(), ", got ", options.alpha);
  const Tensor terms = options.alpha == 1
                           ? source
                           : source.to(kernels::compute_dtype(x.dtype())) *
                                 (is_floating_point(x.dtype()) ? TensorOrScalar(options.alpha)
                                                               : kernels::convert<int64_t>(options.alpha));
  return with_sums(op, x, dim, as_indices(op, index).reshape(along).expand(shape), terms);
}

Tensor one_hot(const Tensor& labels, int64_t num_classes) {
  const char* op = "one_hot";
  const Tensor indices = as_indices(op, labels).unsqueeze(-1);
  if (num_classes == -1) {
    kernels::refuse_read_in_capture(op, labels.device());
    if (labels.numel() == 0)
      fail(op, ": there are no labels in ", labels.shape(), " to count the classes by; give num_classes");
    num_classes = std::clamp<int64_t>(indices.amax().item<int64_t>(), 0, INT64_MAX - 1) + 1;
  }
  if (num_classes < 1) fail(op, ": num_classes must be positive, got ", num_classes);
  check_sizes(op, join(labels.shape(), num_classes));
  return scattered_sums(op, join(labels.shape(), num_classes), labels.dim(), indices, ones_like(indices));
}

Tensor nonzero(const Tensor& x) {
  Tensor rest = true_positions("nonzero", x.detach().to(DType::Bool));
  if (x.dim() == 0 || rest.numel() == 0)
    return empty({rest.numel(), x.dim()}, {.dtype = DType::I64, .device = x.device()});
  std::vector<Tensor> coordinates(x.dim());
  for (int d = x.dim() - 1; d > 0; --d) {
    const Tensor outer = (rest.to(DType::F64) / x.size(d)).to(DType::I64);
    coordinates[d] = rest - outer * x.size(d);
    rest = outer;
  }
  coordinates[0] = rest;
  return stack(coordinates, 1);
}

Tensor masked_select(const Tensor& x, const Tensor& mask) {
  const char* op = "masked_select";
  if (mask.dtype() != DType::Bool) fail(op, ": the mask must be bool, got ", mask.dtype());
  check_same_device(op, x, mask);
  const std::optional<Shape> shape = try_broadcast(x.shape(), mask.shape());
  if (!shape) fail(op, ": cannot broadcast ", x.shape(), " with a mask of ", mask.shape());
  return gather(op, x.expand(*shape).flatten(), 0, true_positions(op, mask.expand(*shape)));
}

}  // namespace lockstep
