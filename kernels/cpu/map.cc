#include <algorithm>

#include <lockstep/kernels/calls/map.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/vector_math.h>
#include <lockstep/kernels/math/formulas.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

constexpr int64_t kTile = 1024;          // four of these stay in the L1 cache
constexpr int64_t kTransposedRows = 16;  // one cache line of each column

using Traversal = decltype(Map::walk);

template <class T>
struct Loop {
  void (*run)(T* out, const T* a, const T* b, const T* c, int64_t count) = nullptr;
  int arity = 0;
};

template <class F, class T>
constexpr Loop<T> loop_of() {
  if constexpr (F::kKind == formula::Kind::Real && std::is_integral_v<T>) {
    return {};
  } else {
    return {[](T* out, const T* a, const T* b, const T* c, int64_t count) {
#pragma omp simd
              for (int64_t i = 0; i < count; ++i) {
                out[i] = formula::evaluate<F>(a[i], F::kArity > 1 ? b[i] : T{}, F::kArity > 2 ? c[i] : T{});
              }
            },
            F::kArity};
  }
}

template <class T, class... All>
Loop<T> find_loop(int index, formula::List<All...> /*formulas*/) {
  static constexpr Loop<T> kLoops[] = {loop_of<All, T>()...};
  return kLoops[index];
}

/// A dimension along which some array is dense although it jumps along the innermost one, or else 0.
int transposed_dim(const Traversal& walk) {
  for (const auto& strides : walk.strides) {
    for (int d = 1; d < walk.rank; ++d) {
      if (strides[0] > 1 && strides[d] == 1) return d;
    }
  }
  return 0;
}

/// Works in tiles over the two innermost dimensions, so that short rows still make long loops. The
/// tiles do not depend on the number of threads, and so neither do the results.
template <class T>
void map_tiles(const Map& call, const Traversal& walk, bool transposing) {
  const Loop<T> loop = find_loop<T>(call.formula, formula::Formulas{});
  const int64_t width = walk.sizes[0];
  const int64_t height = walk.rank > 1 ? walk.sizes[1] : 1;
  const int64_t columns = std::min(width, transposing ? kTile / std::min(height, kTransposedRows) : kTile);
  const int64_t rows = std::min(height, kTile / columns);
  const int64_t across = ceil_div(width, columns);
  const int64_t down = ceil_div(height, rows);

  parallel_for(walk.numel / (width * height) * down * across, rows * columns,
               [&](int64_t begin, int64_t end) {
                 alignas(64) T scratch[1 + Map::kMaxInputs][kTile];
                 const T* in[Map::kMaxInputs] = {};
                 for (int k = 0; k < loop.arity; ++k) {
                   if (call.inputs[k].data != nullptr) continue;
                   std::fill_n(scratch[1 + k], rows * columns, call.inputs[k].constant<T>());
                   in[k] = scratch[1 + k];
                 }
                 for (int64_t t = begin; t < end; ++t) {
                   // Transposing tiles follow the columns, so that reads can be prefetched.
                   const int64_t column = (transposing ? t / down % across : t % across) * columns;
                   const int64_t row = (transposing ? t % down : t / across % down) * rows;
                   int64_t offsets[1 + Map::kMaxInputs];
                   walk.locate((t / across / down * height + row) * width + column, offsets);
                   const auto tile = [&](int array) {
                     return Tile{std::min(rows, height - row), std::min(columns, width - column),
                                 walk.strides[array][1], walk.strides[array][0]};
                   };
                   for (int k = 0; k < loop.arity; ++k) {
                     const Map::Input& input = call.inputs[k];
                     if (input.data == nullptr) continue;
                     in[k] = view_tile(scratch[1 + k], advance(input.data, input.dtype, offsets[1 + k]),
                                       input.dtype, tile(1 + k));
                   }
                   void* out = advance(call.out, call.out_dtype, offsets[0]);
                   const bool direct = call.out_dtype == kComputeDType<T> && tile(0).is_dense();
                   loop.run(direct ? static_cast<T*>(out) : scratch[0], in[0], in[1], in[2], tile(0).size());
                   if (!direct) store_tile(out, call.out_dtype, tile(0), scratch[0]);
                 }
               });
}

}  // namespace
}  // namespace cpu

void Map::on_cpu() const {
  const auto run = [this](const cpu::Traversal& order, bool transposing) {
    visit_compute(compute, [&]<class T>(T) { cpu::map_tiles<T>(*this, order, transposing); });
  };
  const int dim = cpu::transposed_dim(walk);
  if (dim == 0) return run(walk, false);
  // Tiles over both dense dimensions use the whole of each cache line that they touch.
  cpu::Traversal order = walk;
  std::swap(order.sizes[1], order.sizes[dim]);
  for (auto& strides : order.strides) std::swap(strides[1], strides[dim]);
  run(order, true);
}

}  // namespace lockstep::kernels
