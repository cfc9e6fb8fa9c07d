#include <algorithm>
#include <numeric>

#include <lockstep/kernels/calls/gemm.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/multiply.h>
#include <lockstep/kernels/cpu/onednn/matmul.h>
#include <lockstep/kernels/cpu/parallel.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

constexpr int64_t kPanel = 16;  // pieces start on a vector boundary
// A tile of the result is started, summed and stored while it is in the cache, and so are 16-bit factors
// widened.
constexpr int64_t kTileRows = 512;
constexpr int64_t kTileColumns = 960;
constexpr int64_t kWidenedDepth = 512;
constexpr int64_t kMultipliesPerElement = 8;  // of GEMM, in the time of one elementwise result

/// A rectangle of one matrix of the result.
struct Part {
  int64_t batch;
  int64_t row, column;
  int64_t m, n;
};

/// One thread's room for what it converts.
struct Scratch {
  Buffer a, b, bias, out;
};

template <class T>
T* reserve(Buffer& buffer, int64_t count) {
  buffer.reserve(Device::cpu(), count * sizeof(T));
  return buffer.data<T>();
}

/// `rows` by `columns` of a factor, from (`row`, `column`) on.
template <class T>
Factor<T> block_of(const Matrix& matrix, DType dtype, const Part& part, int64_t row, int64_t column,
                   int64_t rows, int64_t columns, Buffer& scratch) {
  if (matrix.transposed) {
    std::swap(row, column);
    std::swap(rows, columns);
  }
  const void* first =
      advance(matrix.data, dtype, part.batch * matrix.batch_stride + row * matrix.row_stride + column);
  if (dtype == kComputeDType<T>) return {static_cast<const T*>(first), matrix.row_stride, matrix.transposed};
  T* wide = reserve<T>(scratch, rows * columns);
  load_tile(wide, first, dtype, {.rows = rows, .columns = columns, .row_stride = matrix.row_stride});
  return {wide, columns, matrix.transposed};
}

template <class T>
void compute_tile(const Gemm& call, const Part& tile, Scratch& scratch) {
  const bool narrow = call.out_dtype() != kComputeDType<T>;
  const int64_t out_stride = call.out_row_stride;
  void* out = advance(call.out, call.out_dtype(),
                      tile.batch * call.out_batch_stride + tile.row * out_stride + tile.column);
  T* sums = narrow ? reserve<T>(scratch.out, tile.m * tile.n) : static_cast<T*>(out);
  const int64_t stride = narrow ? tile.n : out_stride;
  const Tile stored{.rows = tile.m, .columns = tile.n, .row_stride = out_stride};
  if (narrow && call.accumulate) load_tile(sums, out, call.dtype, stored);

  const T* bias = call.bias == nullptr ? nullptr
                                       : view_tile(narrow ? reserve<T>(scratch.bias, tile.n) : nullptr,
                                                   advance(call.bias, call.dtype, tile.column), call.dtype,
                                                   {.columns = tile.n});
  for (int64_t i = 0; i < tile.m; ++i) {
    T* line = sums + i * stride;
    if (!call.accumulate) std::fill_n(line, tile.n, T{0});
    if (bias != nullptr) std::transform(line, line + tile.n, bias, line, std::plus<>());
  }
  const int64_t step = call.dtype != kComputeDType<T> ? kWidenedDepth : call.k;
  const bool by_onednn = call.dtype == DType::BF16 &&
                         onednn::try_multiply_add(onednn::tile_of(call, tile.batch, tile.row, tile.column,
                                                                  tile.m, tile.n, sums, stride));
  for (int64_t done = 0; !by_onednn && done < call.k; done += step) {
    const int64_t depth = std::min(step, call.k - done);
    multiply_add(tile.m, tile.n, depth, static_cast<T>(call.alpha),
                 block_of<T>(call.a, call.dtype, tile, tile.row, done, tile.m, depth, scratch.a),
                 block_of<T>(call.b, call.dtype, tile, done, tile.column, depth, tile.n, scratch.b), sums,
                 stride);
  }
  if (narrow) store_tile(out, call.dtype, stored, sums);
}

/// The size of the equal pieces, on vector boundaries, that cut `size` into at least `count`.
int64_t piece_size(int64_t size, int64_t count) { return round_up(ceil_div(size, count), kPanel); }

template <class T>
void compute_part(const Gemm& call, const Part& part, Scratch& scratch) {
  const int64_t rows = piece_size(part.m, ceil_div(part.m, kTileRows));
  const int64_t columns = piece_size(part.n, ceil_div(part.n, kTileColumns));
  for (int64_t i = 0; i < part.m; i += rows) {
    for (int64_t j = 0; j < part.n; j += columns) {
      compute_tile<T>(call,
                      {part.batch, part.row + i, part.column + j, std::min(rows, part.m - i),
                       std::min(columns, part.n - j)},
                      scratch);
    }
  }
}

template <class T>
void gemm(const Gemm& call) {
  // Each piece packs the whole of the other operand again, so the longer side is the one to cut.
  const bool by_rows = call.m > call.n;
  const int64_t side = by_rows ? call.m : call.n;
  const int64_t matrices = call.batch;
  const int64_t threads = get_num_threads();
  const int64_t work = call.m * call.n * call.k / kMultipliesPerElement;
  const int64_t piece =
      piece_size(side, std::clamp(work / kGrain, int64_t{1}, threads / std::gcd(threads, matrices)));
  const int64_t pieces = ceil_div(side, piece);

  parallel_for(matrices * pieces, work / pieces, [&](int64_t begin, int64_t end) {
    Scratch scratch;
    for (int64_t job = begin; job < end; ++job) {
      Part part{job / pieces, 0, 0, call.m, call.n};
      const int64_t start = job % pieces * piece;
      (by_rows ? part.row : part.column) = start;
      (by_rows ? part.m : part.n) = std::min(piece, side - start);
      compute_part<T>(call, part, scratch);
    }
  });
}

}  // namespace
}  // namespace cpu

void Gemm::on_cpu() const {
  cpu::visit_real(dtype, [&]<class T>(T) { cpu::gemm<T>(*this); });
}

}  // namespace lockstep::kernels
