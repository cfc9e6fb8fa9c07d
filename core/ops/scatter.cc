// There are three ways, and the sizes alone choose. Whole rows, and a GPU's few long lines, are sorted by
// their destination. Many lines are each walked by one thread. The CPU's few long lines are cut into parts.

#include <algorithm>
#include <bit>

#include <lockstep/core/creation.h>
#include <lockstep/core/ops/scatter.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/for_each.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/kernels/calls/embedding.h>

namespace lockstep::detail {
namespace {

/// The first of the trailing dimensions along which whole rows go to one place, as with `index_select`.
int start_of_rows(const Tensor& sums, int dim, const Tensor& index) {
  int d = index.dim();
  while (d - 1 > dim && index.size(d - 1) == sums.size(d - 1) &&
         (index.size(d - 1) == 1 || index.strides()[d - 1] == 0))
    --d;
  return d;
}

/// `sums` is contiguous.
void scatter_by_sorting(const char* op, const Tensor& sums, int dim, const Tensor& index,
                        const Tensor& source, int leading) {
  const Shape shape = part(index.shape(), 0, leading);
  const Shape destinations = part(sums.shape(), 0, leading);
  const Shape index_strides = part(index.strides(), 0, leading);
  Shape strides = kernels::contiguous_strides(destinations);
  kernels::IndexedDim along = indexed_dim(op, sums, dim);
  along.stride = std::exchange(strides[dim], 0);
  const Tensor rows = allocate(op, shape, DType::I64, source.device());
  constexpr int64_t kNowhere = -1;
  for_each(
      op, source.device(), rows.numel(),
      kernels::ScatterRows{
          data<int64_t>(rows), data<int64_t>(index), along, {shape, {&index_strides, &strides}}, kNowhere});
  const Tensor matrix = sums.detach().view({destinations.numel(), -1});
  sum_rows(op, {.buffer = matrix, .accumulate = true, .factor = 1}, source, rows, kNowhere);
}

void scatter_by_lines(const char* op, const Tensor& sums, int dim, const Tensor& index,
                      const Tensor& source) {
  constexpr int64_t kMostParts = 64;
  constexpr int64_t kShortestPart = 4096;
  Shape lines = source.shape();
  const int64_t length = std::exchange(lines[dim], 1);
  const bool is_cpu = source.device().is_cpu();
  const int64_t wanted = is_cpu ? std::min(kMostParts / lines.numel(), length / kShortestPart) : 1;
  // A part can have sums of its own if those are small beside its terms. Sharing out the sums instead changes
  // no bit, and so may follow the number of threads.
  const int64_t copies = std::min(wanted, source.numel() / std::max<int64_t>(2 * sums.numel(), 1));
  const int64_t parts =
      copies > 1 ? copies
                 : std::clamp<int64_t>(get_num_threads() / lines.numel(), 1, std::max<int64_t>(wanted, 1));
  const Tensor own = copies > 1 ? zeros({copies, sums.numel()}, {.dtype = sums.dtype()}) : Tensor();
  const Tensor out = own.defined() ? own[0].view(sums.shape()) : sums;
  for_each(op, source.device(), lines.numel() * parts,
           kernels::ScatterAdd{.out = data(out),
                               .source = data(source),
                               .source_dtype = source.dtype(),
                               .indices = data<int64_t>(index),
                               .dim = indexed_dim(op, out, dim),
                               .length = length,
                               .index_stride = index.strides()[dim],
                               .source_stride = source.strides()[dim],
                               .parts = parts,
                               .lines = {lines, {&index.strides(), &source.strides(), &out.strides()}},
                               .part_stride = own.defined() ? sums.numel() : 0});
  if (own.defined()) map_into<formula::Add>(op, sums, {sums, own.sum(0).view(sums.shape())}, sums.dtype());
}

}  // namespace

kernels::IndexedDim indexed_dim(const char* op, const Tensor& x, int dim) {
  return {.size = x.shape()[dim],
          .stride = x.strides()[dim],
          .op = op,
          .fault = kernels::runtime(x.device()).fault()};
}

void sum_rows(const char* op, const Deposit& into, const Tensor& grad, const Tensor& indices,
              int64_t padding) {
  if (grad.numel() == 0) {
    if (!into.accumulate) into.buffer.zero_();
    return;
  }
  const Tensor g = grad.detach().contiguous();
  const Tensor flat = indices.to(DType::I64).contiguous();
  kernels::dispatch(op, g.device(),
                    kernels::EmbeddingGrad{.dtype = g.dtype(),
                                           .count = flat.numel(),
                                           .width = into.buffer.size(1),
                                           .rows = indexed_dim(op, into.buffer, 0),
                                           .padding = padding,
                                           .indices = data<int64_t>(flat),
                                           .dy = data(g),
                                           .out = data(into.buffer),
                                           .accumulate = into.accumulate,
                                           .alpha = into.factor,
                                           .weight = into.weight});
}

void scatter_into(const char* op, const Tensor& sums, int dim, const Tensor& index, const Tensor& source) {
  if (source.numel() == 0) return;
  constexpr int64_t kNarrowestRow = 8;
  constexpr int64_t kLongestWalk = 64;
  const auto modes = plain_modes();
  const int leading = start_of_rows(sums, dim, index);
  const int64_t length = source.size(dim);
  const bool is_serial = kernels::ScatterAdd::would_idle(source.device(), source.numel() / length);
  const bool has_rows = part(index.shape(), leading, index.dim()).numel() >= kNarrowestRow;
  // A key holds a destination and a position.
  const auto bits = [](const Tensor& x) { return std::bit_width(static_cast<uint64_t>(x.numel())); };
  if (length <= kLongestWalk || sums.numel() == 0 || !(is_serial || has_rows) ||
      bits(sums) + bits(source) > 62 || !is_floating_point(source.dtype())) {
    scatter_by_lines(op, sums, dim, index, source);
  } else {
    const Tensor dense = sums.contiguous();
    scatter_by_sorting(op, dense, dim, index, source, leading);
    if (!dense.is_same(sums)) copy_into(sums, dense, op);
  }
  kernels::raise_known_fault(source.device());
}

}  // namespace lockstep::detail
