#include <algorithm>

#include <lockstep/kernels/cpu/onednn/matmul.h>
#include <lockstep/kernels/cpu/onednn/primitive.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/processor.h>

namespace lockstep::kernels::cpu::onednn {
namespace {

// Below these, a call's overhead eats the gain, and each new bf16 shape costs about 2 ms to compile.
constexpr int64_t kLeastSide = 32;
constexpr int64_t kLeastMultiplies = int64_t{1} << 22;
// A primitive is given no more of k than this. Its factors then stay in the cache, and its scratch is
// bounded.
constexpr int64_t kMostDepth = 1024;

/// The part of `matrix` from (`row`, `column`) on.
Matrix starting_at(Matrix matrix, DType dtype, int64_t row, int64_t column) {
  if (matrix.transposed) std::swap(row, column);
  matrix.data = advance(matrix.data, dtype, row * matrix.row_stride + column);
  return matrix;
}

/// f32 needs no primitive: oneDNN's BLAS-like function is as fast, and compiles nothing for a new shape.
void multiply_add_f32(const Product& p) {
  const OneThread one_thread;
  check(library()->sgemm(p.a.transposed ? 'T' : 'N', p.b.transposed ? 'T' : 'N', p.m, p.n, p.k, p.alpha,
                         p.a.data, p.a.row_stride, p.b.data, p.b.row_stride, 1, p.out, p.out_row_stride));
}

Layout layout_of(const Matrix& matrix, DType dtype, int64_t rows, int64_t columns) {
  if (matrix.transposed) return {dtype, {rows, columns}, {1, matrix.row_stride}};
  return {dtype, {rows, columns}, {matrix.row_stride, 1}};
}

Owned describe(const Product& p, int64_t depth) {
  const Library& dnnl = *library();
  const Layout a = layout_of(p.a, p.dtype, p.m, depth);
  const Layout b = layout_of(p.b, p.dtype, depth, p.n);
  const Layout out(DType::F32, {p.m, p.n}, {p.out_row_stride, 1});
  const Owned attributes = make_attributes(/*accumulate=*/true);
  Handle descriptor = nullptr;
  Status status = 0;
  if (dnnl.version.major == 2) {
    Version2Matmul operation = {};
    check(dnnl.v2.matmul_desc_init(&operation, a.get(), b.get(), nullptr, out.get()));
    status = dnnl.v2.primitive_desc_create(&descriptor, &operation, attributes.get(), dnnl.engine, nullptr);
  } else {
    status = dnnl.v3.matmul_primitive_desc_create(&descriptor, dnnl.engine, a.get(), b.get(), nullptr,
                                                  out.get(), attributes.get());
  }
  return owned_descriptor(status, descriptor);
}

/// The primitive that adds `depth` of the k terms of each result.
std::shared_ptr<const Primitive> primitive_for(const Product& p, int64_t depth) {
  const int64_t key[] = {Primitive::kMatmul,
                         static_cast<int64_t>(p.dtype),
                         p.m,
                         p.n,
                         depth,
                         p.a.row_stride,
                         p.a.transposed,
                         p.b.row_stride,
                         p.b.transposed,
                         p.out_row_stride};
  return Primitive::find(key, [&] { return describe(p, depth); });
}

/// out += a * b, without alpha.
bool try_unscaled(const Product& p) {
  const int64_t step = std::min(p.k, round_up(ceil_div(p.k, ceil_div(p.k, kMostDepth)), 32));
  // Both are found first, since there is no falling back once `out` has changed.
  const auto whole = primitive_for(p, step);
  const auto rest = p.k % step == 0 ? whole : primitive_for(p, p.k % step);
  if (whole == nullptr || rest == nullptr) return false;
  for (int64_t done = 0; done < p.k; done += step) {
    const Primitive& primitive = done + step <= p.k ? *whole : *rest;
    primitive.run({{Role::Source, starting_at(p.a, p.dtype, 0, done).data},
                   {Role::Weights, starting_at(p.b, p.dtype, done, 0).data},
                   {Role::Destination, p.out}});
  }
  return true;
}

/// The two versions scale in different ways, and not in all of their fast kernels, so alpha is applied here.
bool try_scaled(const Product& p) {
  const Buffer sums(runtime(), p.m * p.n * sizeof(float));
  std::fill_n(sums.data<float>(), p.m * p.n, 0.0F);
  Product unscaled = p;
  unscaled.out = sums.data();
  unscaled.out_row_stride = p.n;
  if (!try_unscaled(unscaled)) return false;
  for (int64_t i = 0; i < p.m; ++i) {
    const float* from = sums.data<float>() + i * p.n;
    float* to = static_cast<float*>(p.out) + i * p.out_row_stride;
    for (int64_t j = 0; j < p.n; ++j) to[j] += p.alpha * from[j];
  }
  return true;
}

/// oneDNN refuses a stride below the length of a row, which a single row may have. And with an alpha of 0 it
/// skips the product, where Eigen's NaN times 0 is NaN.
bool is_supported(const Product& p) {
  return p.a.row_stride >= (p.a.transposed ? p.m : p.k) && p.b.row_stride >= (p.b.transposed ? p.k : p.n) &&
         p.out_row_stride >= p.n && p.alpha != 0;
}

}  // namespace

Product tile_of(const Gemm& call, int64_t batch, int64_t row, int64_t column, int64_t m, int64_t n,
                void* sums, int64_t sums_row_stride) {
  const auto in_batch = [&](Matrix matrix) {
    matrix.data = advance(matrix.data, call.dtype, batch * matrix.batch_stride);
    return matrix;
  };
  return {.dtype = call.dtype,
          .m = m,
          .n = n,
          .k = call.k,
          .alpha = static_cast<float>(call.alpha),
          .a = starting_at(in_batch(call.a), call.dtype, row, 0),
          .b = starting_at(in_batch(call.b), call.dtype, 0, column),
          .out = sums,
          .out_row_stride = sums_row_stride};
}

Machine Machine::current() {
#ifdef __x86_64__
  return {.has_avx512 = __builtin_cpu_supports("avx512vl") != 0,
          .has_bf16 = __builtin_cpu_supports("avx512bf16") != 0,
          .is_intel = __builtin_cpu_is("intel") != 0,
          .eigen_has_avx512 = kCompiledLevel >= 4};
#else
  return {};
#endif
}

bool wins(const Product& p, const Machine& machine) {
  if (std::min({p.m, p.n, p.k}) < kLeastSide || p.m * p.n * p.k < kLeastMultiplies) return false;
  // oneDNN's emulated bf16 has a third of the speed of its f32, so without the instructions we widen first.
  if (p.dtype == DType::BF16) return machine.has_bf16;
  // With AVX-512 on both sides, oneDNN is ahead on Intel's cores, and on AMD's level with our own panels.
  return machine.has_avx512 && (machine.is_intel || !machine.eigen_has_avx512);
}

bool try_multiply_add(const Product& p) {
  const bool wanted = use() == Use::Always || (use() == Use::WhereItWins && wins(p, Machine::current()));
  if (!wanted || !is_supported(p) || library() == nullptr) return false;
  if (p.dtype == DType::BF16) return p.alpha == 1 ? try_unscaled(p) : try_scaled(p);
  multiply_add_f32(p);
  return true;
}

}  // namespace lockstep::kernels::cpu::onednn
