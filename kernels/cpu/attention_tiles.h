#pragma once

// What the CPU's fused attention and its gradient share: small dense matrices that stay in the cache, and the
// scores of a few queries against a few keys.

#include <algorithm>
#include <numeric>
#include <vector>

#include <lockstep/kernels/calls/fused_attention.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/dropout.h>
#include <lockstep/kernels/cpu/indexed_product.h>

namespace lockstep::kernels::cpu::attention {

// A tile of scores and its gradient fit the L2 cache together. With a power of two as the length of their
// rows, a column would fall into few sets of the L1 cache.
constexpr int64_t kTileQueries = 96;
constexpr int64_t kTileKeys = 5 * kWidestPanel;

struct Range {
  int64_t first;
  int64_t count;

  /// The part of `total` that starts at `first`.
  static Range from(int64_t first, int64_t most, int64_t total) {
    return {first, std::min(most, total - first)};
  }
  int64_t end() const { return first + count; }
};

struct Head {
  int64_t batch;
  int64_t head;
};

inline void* address(const HeadArray& array, Head at, int64_t row, int64_t column = 0) {
  const auto& strides = array.strides;
  return advance(array.data, array.dtype,
                 at.batch * strides[0] + at.head * strides[1] + row * strides[2] + column * strides[3]);
}

/// A query's number among those of all heads.
inline int64_t query_number(const FusedAttention& call, Head at, int64_t query) {
  return (at.batch * call.heads + at.head) * call.queries + query;
}

/// How many of `keys` a query may see.
inline int64_t visible_to(const FusedAttention& call, int64_t query, Range keys) {
  return call.causal ? std::clamp<int64_t>(query + call.diagonal + 1 - keys.first, 0, keys.count)
                     : keys.count;
}

/// The start of `keys` that is worth computing for `queries`. It may be empty.
inline Range visible_to(const FusedAttention& call, Range queries, Range keys) {
  return {keys.first,
          std::min(keys.count, round_up(visible_to(call, queries.end() - 1, keys), kWidestPanel))};
}

/// A query's weights are exp(score - shift) * factor. A single log-sum-exp would lose the factor beside a
/// large shift, such as a mask of -1e9.
template <class T>
struct Softmax {
  T shift;
  T factor;
};

/// A contiguous matrix whose memory is reused.
template <class T>
class Dense {
 public:
  void resize(int64_t rows, int64_t columns) {
    memory_.reserve(Device::cpu(), rows * columns * sizeof(T));
    if (rows == std::ssize(rows_) && columns == std::ssize(columns_)) return;
    rows_.resize(rows);
    columns_.resize(columns);
    for (int64_t i = 0; i < rows; ++i) rows_[i] = i * columns;
    std::iota(columns_.begin(), columns_.end(), 0);
  }

  void zero(int64_t rows, int64_t columns) {
    resize(rows, columns);
    std::fill_n(row(0), size(), T{0});
  }

  void load(const HeadArray& array, Head at, Range rows, int64_t columns, double factor = 1) {
    resize(rows.count, columns);
    load_tile(row(0), address(array, at, rows.first), array.dtype, tile_of(array));
    if (factor != 1) scale(0, rows.count, static_cast<T>(factor));
  }

  void store(const HeadArray& array, Head at, int64_t first_row) const {
    store_tile(address(array, at, first_row), array.dtype, tile_of(array), row(0));
  }

  void scale(int64_t first_row, int64_t rows, T factor) const {
    std::for_each_n(row(first_row), rows * std::ssize(columns_), [factor](T& x) { x *= factor; });
  }

  T* row(int64_t i) const { return memory_.data<T>() + i * std::ssize(columns_); }
  int64_t size() const { return std::ssize(rows_) * std::ssize(columns_); }
  Indexed<T> all() const { return {row(0), rows_, columns_}; }
  Indexed<T> rows(int64_t first, int64_t count) const {
    return {row(0), std::span(rows_).subspan(first, count), columns_};
  }

 private:
  Tile tile_of(const HeadArray& array) const {
    return {std::ssize(rows_), std::ssize(columns_), array.strides[2], array.strides[3]};
  }

  Buffer memory_;
  std::vector<int64_t> rows_;
  std::vector<int64_t> columns_;
};

/// The softmax's argument for some queries and keys of one head, with -inf where a key is hidden. The forward
/// and the gradient get the same bits, however they cut their tiles.
template <class T>
void compute_scores(const FusedAttention& call, Head at, Range queries, Range keys,
                    const Indexed<T>& scaled_q, const Packed<T>& transposed_k, Dense<T>& scores) {
  scores.resize(queries.count, keys.count);
  transposed_k.multiply(scaled_q, scores.all(), false);
  alignas(64) T scratch[kTileKeys];
  for (int64_t query = queries.first; query < queries.end(); ++query) {
    T* __restrict x = scores.row(query - queries.first);
    const int64_t n = visible_to(call, query, keys);
    std::fill(x + n, x + keys.count, -INFINITY);
    if (n == 0) continue;
    const auto read = [&](const HeadArray& array) {
      return view_tile(scratch, address(array, at, query, keys.first), array.dtype,
                       {.columns = n, .column_stride = array.strides[3]});
    };
    for (const HeadArray& array : call.addends) {
      if (array.data == nullptr) continue;
      const T* addend = read(array);
      for (int64_t i = 0; i < n; ++i) x[i] += addend[i];
    }
    if (call.allowed.data == nullptr) continue;
    const T* allowed = read(call.allowed);
#pragma omp simd
    for (int64_t i = 0; i < n; ++i) {
      const T score = x[i];
      x[i] = allowed[i] != 0 ? score : -INFINITY;
    }
  }
}

/// Applies the call's dropout to a tile. `from` may be `to`.
template <class T>
void drop_tile(const FusedAttention& call, Head at, Range queries, Range keys, const Dense<T>& from,
               const Dense<T>& to) {
  const int64_t first = query_number(call, at, queries.first) * call.keys + keys.first;
  if (keys.count == call.keys) return drop(call.dropout, first, from.row(0), to.row(0), from.size());
  for (int64_t i = 0; i < queries.count; ++i)
    drop(call.dropout, first + i * call.keys, from.row(i), to.row(i), keys.count);
}

}  // namespace lockstep::kernels::cpu::attention
