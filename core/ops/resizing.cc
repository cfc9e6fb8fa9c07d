// Each kind of resizing is a sparse matrix along the rows and another along the columns. Its gradient is the
// same op with the matrices transposed, so it needs no scatter.

#include <algorithm>
#include <cmath>

#include <lockstep/core/autograd/node.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/ops/sliding_windows.h>
#include <lockstep/core/pooling.h>
#include <lockstep/core/resizing.h>
#include <lockstep/kernels/calls/resample.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep {

using namespace detail;

namespace {

struct SparseMatrix {
  struct Term {
    int64_t row;
    int64_t column;
    double weight;
  };

  int64_t rows;
  int64_t columns;
  std::vector<Term> terms = {};  ///< in the order of their rows

  SparseMatrix transposed() const {
    SparseMatrix result{columns, rows, terms};
    for (Term& term : result.terms) std::swap(term.row, term.column);
    std::ranges::stable_sort(result.terms, {}, &Term::row);
    return result;
  }
};

/// Multiplies dimension `dim` of `x`, and gives a result in `dtype`.
Tensor resample(const char* op, const Tensor& x, int dim, const SparseMatrix& matrix, DType dtype,
                MemoryFormat format) {
  Shape shape = x.shape();
  shape[dim] = matrix.rows;
  const Tensor y = allocate(op, shape, dtype, x.device(), format);
  if (y.numel() > 0) {
    std::vector<int64_t> places(matrix.rows + 1);  // the starts, and then the positions
    std::vector<double> weights;
    for (const auto& [row, column, weight] : matrix.terms) {
      ++places[row + 1];
      places.push_back(column);
      weights.push_back(weight);
    }
    for (int64_t row = 0; row < matrix.rows; ++row) places[row + 1] += places[row];
    const Tensor places_there = tensor(places, {.device = x.device()});
    const Tensor weights_there = tensor(weights, {.device = x.device()});
    const Tensor in = x.detach().to(format);
    const int64_t inner = strides_in(format, shape)[dim];
    kernels::dispatch(op, x.device(),
                      kernels::Resample{.starts = data<int64_t>(places_there),
                                        .positions = data<int64_t>(places_there) + matrix.rows + 1,
                                        .weights = data<double>(weights_there),
                                        .outer = y.numel() / inner / matrix.rows,
                                        .from = matrix.columns,
                                        .to = matrix.rows,
                                        .inner = inner,
                                        .in = data(in),
                                        .in_dtype = x.dtype(),
                                        .out = data(y),
                                        .out_dtype = dtype});
  }
  return record(op, y, {x}, {}, [op, dim, matrix, format](GradContext& ctx) {
    ctx.give(0, resample(op, ctx.grad(), dim, matrix.transposed(), ctx.input_dtype(0), format));
  });
}

/// `matrix_for(from, to)` gives one dimension's matrix.
template <class MatrixFor>
Tensor resize(const char* op, const Tensor& x, Size2d size, const MatrixFor& matrix_for) {
  const auto along = [&](const Tensor& image, int dim, DType dtype) {
    return resample(op, image, x.dim() + dim, matrix_for(x.size(dim), dim == -1 ? size.width : size.height),
                    dtype, format_of(x));
  };
  // Within a row the kernels have no vectors, so that pass goes where there are fewer rows.
  const bool grows = size.height > x.size(-2);
  return along(along(x, grows ? -1 : -2, kernels::compute_dtype(x.dtype())), grows ? -2 : -1, x.dtype());
}

void check_output_size(const char* op, const Tensor& x, double height, double width) {
  constexpr double kLongestSide = 1 << 24;
  if (!(height >= 1 && width >= 1 && height <= kLongestSide && width <= kLongestSide))
    fail(op, ": the sides of the result must be from 1 to 2^24, but for ", x.shape(), " would be ", height,
         " and ", width);
}

SparseMatrix interpolation(int64_t from, int64_t to, const InterpolateOptions& o) {
  SparseMatrix matrix{to, from};
  const double pace = o.align_corners
                          ? static_cast<double>(from - 1) / static_cast<double>(std::max<int64_t>(to - 1, 1))
                      : o.scale_factor ? 1 / *o.scale_factor
                                       : static_cast<double>(from) / static_cast<double>(to);
  for (int64_t row = 0; row < to; ++row) {
    const auto at = static_cast<double>(row);
    if (from == to) {
      matrix.terms.push_back({row, row, 1});
    } else if (o.mode == InterpolateMode::Nearest) {
      // In floats, which decide PyTorch's ties.
      const auto nearest =
          to == 2 * from ? row / 2 : static_cast<int64_t>(static_cast<float>(at) * static_cast<float>(pace));
      matrix.terms.push_back({row, std::min(nearest, from - 1), 1});
    } else {
      const double source = std::clamp(o.align_corners ? at * pace : (at + 0.5) * pace - 0.5, 0.0,
                                       static_cast<double>(from - 1));
      const double share = source - std::floor(source);
      matrix.terms.push_back({row, static_cast<int64_t>(source), 1 - share});
      if (share > 0) matrix.terms.push_back({row, static_cast<int64_t>(source) + 1, share});
    }
  }
  return matrix;
}

}  // namespace

Tensor adaptive_avg_pool2d(const Tensor& x, Size2d size) {
  const char* op = "adaptive_avg_pool2d";
  check_images(op, x);
  check_output_size(op, x, static_cast<double>(size.height), static_cast<double>(size.width));
  if (size.height == 1 && size.width == 1) return x.mean({-2, -1}, true).to(x.dtype()).to(format_of(x));
  if (x.size(-2) % size.height == 0 && x.size(-1) % size.width == 0)
    return avg_pool2d(x, {x.size(-2) / size.height, x.size(-1) / size.width});
  return resize(op, x, size, [](int64_t from, int64_t to) {
    SparseMatrix matrix{to, from};
    for (int64_t row = 0; row < to; ++row) {
      const int64_t first = row * from / to;
      const int64_t end = kernels::ceil_div((row + 1) * from, to);
      for (int64_t column = first; column < end; ++column)
        matrix.terms.push_back({row, column, 1 / static_cast<double>(end - first)});
    }
    return matrix;
  });
}

Tensor interpolate(const Tensor& x, const InterpolateOptions& options) {
  const char* op = "interpolate";
  const bool is_nearest = options.mode == InterpolateMode::Nearest;
  const bool is_signal = is_nearest && x.dim() == 3;
  if (x.dim() != 4 && !is_signal)
    fail(op, ": the input must be [N, C, H, W], or for Nearest [N, C, L], got ", x.shape());
  if (is_nearest && !is_floating_point(x.dtype()))
    return interpolate(x.to(DType::F64), options).to(x.dtype());
  check_images(op, x);
  if (options.size.has_value() == options.scale_factor.has_value())
    fail(op, ": give either size or scale_factor");
  if (is_nearest && options.align_corners) fail(op, ": align_corners is only for InterpolateMode::Bilinear");
  const auto side = [&](int dim, int64_t Size2d::* given) {
    return options.size ? static_cast<double>((*options.size).*given)
                        : std::floor(static_cast<double>(x.size(dim)) * *options.scale_factor);
  };
  const double height = is_signal ? 1 : side(-2, &Size2d::height);
  const double width = side(-1, &Size2d::width);
  check_output_size(op, x, height, width);
  if (is_signal)
    return resample(op, x, 2, interpolation(x.size(2), static_cast<int64_t>(width), options), x.dtype(),
                    MemoryFormat::Contiguous);
  return resize(op, x, {static_cast<int64_t>(height), static_cast<int64_t>(width)},
                [&](int64_t from, int64_t to) { return interpolation(from, to, options); });
}

}  // namespace lockstep
