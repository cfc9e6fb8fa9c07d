#include <algorithm>

#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/indexing.h>
#include <lockstep/core/joining.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/rearranging.h>
#include <lockstep/core/scans.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/reduce.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep {

using namespace detail;

namespace {

Shape with_size(Shape shape, int dim, int64_t size) {
  shape[dim] = size;
  return shape;
}

/// What goes before or after `x` along `dim`.
Tensor margin_of(const Tensor& x, int dim, int64_t amount, bool is_after, const PadOptions& options) {
  const Shape shape = with_size(x.shape(), dim, amount);
  const int64_t size = x.size(dim);
  if (options.mode == PadMode::Constant) {
    check_fits("pad", options.value, x.dtype());
    return full({}, options.value, {.dtype = x.dtype(), .device = x.device()}).expand(shape);
  }
  if (size <= (options.mode == PadMode::Reflect ? amount : 0))
    fail("pad: dimension ", dim, " of ", x.shape(), " is too short to ",
         options.mode == PadMode::Reflect ? "reflect " : "replicate ", amount);
  if (options.mode == PadMode::Replicate)
    return (is_after ? x.slice(dim, -1) : x.slice(dim, 0, 1)).expand(shape);
  return flip(is_after ? x.slice(dim, size - 1 - amount, size - 1) : x.slice(dim, 1, amount + 1), dim);
}

/// Repeats `x` as [outer, size, inner] along a new dimension, which comes before or after the middle one.
Tensor repeated_along(const char* op, const Tensor& x, int dim, int64_t count, bool interleaves) {
  if (count < 0) fail(op, ": cannot repeat ", x.shape(), " ", count, " times");
  check_sizes(op, {std::max(x.numel(), x.size(dim)), count});
  const Tensor lines =
      x.reshape({part(x.shape(), 0, dim).numel(), x.size(dim), part(x.shape(), dim + 1, x.dim()).numel()});
  const int at = interleaves ? 2 : 1;
  const Tensor once = lines.unsqueeze(at);
  return converted(op, once.expand(with_size(once.shape(), at, count)), x.dtype(), MemoryFormat::Contiguous)
      .view(with_size(x.shape(), dim, x.size(dim) * count));
}

}  // namespace

Tensor pad(const Tensor& x, const std::vector<int64_t>& amounts, const PadOptions& options) {
  if (amounts.size() % 2 != 0 || std::ssize(amounts) / 2 > x.dim())
    fail("pad: ", x.shape(), " takes up to ", x.dim(), " pairs of amounts, got ", amounts.size(), " numbers");
  if (options.mode != PadMode::Constant && options.value != 0)
    fail("pad: only PadMode::Constant takes a value");
  Tensor y = x;
  for (size_t i = 0; i < amounts.size(); i += 2) {
    const int dim = x.dim() - 1 - static_cast<int>(i / 2);
    const auto [before, after] = std::pair(amounts[i], amounts[i + 1]);
    if (before == 0 && after == 0) continue;
    if (std::min(before, after) < -x.size(dim) || std::max(before, after) > INT32_MAX ||
        x.size(dim) + before + after < 0)
      fail("pad: cannot pad dimension ", dim, " of ", x.shape(), " by ", before, " and ", after);
    std::vector<Tensor> parts;
    if (before > 0) parts.push_back(margin_of(y, dim, before, false, options));
    parts.push_back(y);
    if (after > 0) parts.push_back(margin_of(y, dim, after, true, options));
    y = cat(parts, dim);
    if (before < 0 || after < 0)
      y = y.slice(dim, std::max<int64_t>(-before, 0), y.size(dim) + std::min<int64_t>(after, 0))
              .to(format_of(y));
  }
  return y.is_same(x) ? x.clone() : y;
}

Tensor flip(const Tensor& x, const Dims& dims) {
  const Axes axes("flip", x.shape(), dims);
  Shape strides = x.strides();
  int64_t last = 0;
  for (int d = 0; !dims.empty() && d < x.dim(); ++d) {
    if (!axes.contains(d)) continue;
    last += (x.size(d) - 1) * strides[d];
    strides[d] = -strides[d];
  }
  const Tensor y = allocate_like("flip", x, x.dtype());
  // Only a copy ever sees negative strides.
  copy_into(y, make_view(x, x.shape(), strides, last), "flip");
  return record("flip", y, {x}, {}, [dims](GradContext& ctx) { ctx.give(0, flip(ctx.grad(), dims)); });
}

Tensor roll(const Tensor& x, const Dims& shifts, const Dims& dims) {
  if (dims.empty() && shifts.size() == 1) return roll(x.flatten(), shifts, 0).view(x.shape());
  if (shifts.empty() || shifts.size() != dims.size())
    fail("roll: needs a shift for each dimension, got ", shifts, " and ", dims);
  Tensor y = x;
  for (int i = 0; i < dims.size(); ++i) {
    const int dim = wrap_dim("roll", dims[i], x.shape());
    if (x.numel() <= 1) continue;
    const int64_t start = (x.size(dim) - shifts[i] % x.size(dim)) % x.size(dim);
    y = cat({y.slice(dim, start), y.slice(dim, 0, start)}, dim);
  }
  return y.is_same(x) ? x.clone() : y;
}

Tensor repeat(const Tensor& x, const Shape& repeats) {
  if (repeats.size() < x.dim())
    fail("repeat: ", x.shape(), " needs a count for each dimension, got ", repeats);
  Tensor y = x;
  while (y.dim() < repeats.size()) y = y.unsqueeze(0);
  bool is_copy = false;
  for (int d = y.dim() - 1; d >= 0; --d) {
    if (repeats[d] == 1) continue;
    y = repeated_along("repeat", y, d, repeats[d], false);
    is_copy = true;
  }
  return is_copy ? y : y.clone();
}

Tensor repeat_interleave(const Tensor& x, const TensorOrScalar& repeats, std::optional<int> given_dim) {
  const char* op = "repeat_interleave";
  const Tensor entries = given_dim && x.dim() > 0 ? x : x.flatten();
  const int dim = wrap_dim(op, given_dim.value_or(0), entries.shape());
  if (repeats.dtype() != DType::I64 && repeats.dtype() != DType::I32)
    fail(op, ": the counts must be integers, got ", repeats.dtype());
  if (repeats.is_scalar()) return repeated_along(op, entries, dim, repeats.integer(), true);

  const Tensor& given = repeats.tensor();
  if (given.dim() > 1 || (given.numel() != 1 && given.numel() != entries.size(dim)))
    fail(op, ": dimension ", dim, " of ", entries.shape(), " needs one count, or one for each entry, got ",
         given.shape());
  kernels::refuse_read_in_capture(op, given.device());
  if (given.numel() == 1) return repeated_along(op, entries, dim, given.item<int64_t>(), true);
  if (given.numel() == 0) return entries.clone();
  const Tensor ends = cumsum(given, 0);
  const std::vector<int64_t> known = stack({given.amin(), given.amax(), ends[-1]}).to_vector<int64_t>();
  if (known[0] < 0 || known[1] > INT32_MAX)
    fail(op, ": the counts must be from 0 to 2^31, got ", known[0], " to ", known[1]);
  // A copy comes from the entry whose number is that of the entries which have ended by then.
  const TensorOptions counters{.dtype = DType::F64, .device = x.device()};
  const Tensor ended =
      scatter_add(zeros(known[2] + 1, counters), 0, ends.to(x.device()), ones(ends.shape(), counters));
  return entries.index_select(dim, cumsum(ended, 0).slice(0, 0, -1).to(DType::I64));
}

}  // namespace lockstep
