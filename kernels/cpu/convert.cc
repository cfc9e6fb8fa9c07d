#include <algorithm>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/transpose.h>

namespace lockstep::kernels::cpu {
namespace {

template <class To, class From>
void convert_dense(To* __restrict to, const From* __restrict from, int64_t count) {
  int64_t i = 0;
#ifdef __F16C__
  if constexpr (std::is_same_v<To, float> && std::is_same_v<From, Half>) {
    for (; i + 8 <= count; i += 8) {
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
    }
  } else if constexpr (std::is_same_v<To, Half> && std::is_same_v<From, float>) {
    for (; i + 8 <= count; i += 8) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i),
                       _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
    }
  }
#endif
  for (; i < count; ++i) to[i] = convert<To>(from[i]);
}

/// to[c * to_stride + r] = from[r * from_stride + c]. One of the two types is T, in which the squares turn.
/// Going by pieces also keeps rows that are a power of two apart from evicting each other from the cache.
template <class T, class To, class From>
void convert_transposed(To* to, int64_t to_stride, const From* from, int64_t from_stride, int64_t rows,
                        int64_t columns) {
  if constexpr (std::is_same_v<To, From>) {
    transpose(to, to_stride, from, from_stride, rows, columns);
  } else {
    constexpr int64_t kSide = 64;
    alignas(64) T piece[kSide * kSide];
    for (int64_t top = 0; top < rows; top += kSide) {
      for (int64_t left = 0; left < columns; left += kSide) {
        const int64_t height = std::min(kSide, rows - top);
        const int64_t width = std::min(kSide, columns - left);
        const From* source = from + top * from_stride + left;
        To* target = to + left * to_stride + top;
        if constexpr (std::is_same_v<To, T>) {
          for (int64_t r = 0; r < height; ++r)
            convert_dense(piece + r * kSide, source + r * from_stride, width);
          transpose(target, to_stride, piece, kSide, height, width);
        } else {
          transpose(piece, kSide, source, from_stride, height, width);
          for (int64_t c = 0; c < width; ++c)
            convert_dense(target + c * to_stride, piece + c * kSide, height);
        }
      }
    }
  }
}

bool has_dense_columns(const Tile& tile) {
  return tile.row_stride == 1 && tile.column_stride > 1 && tile.rows >= 4;
}

}  // namespace

template <class T>
void load_tile(T* dense, const void* data, DType dtype, const Tile& tile) {
  visit_dtype(dtype, [dense, data, tile]<class Stored>(Stored) {
    const auto* from = static_cast<const Stored*>(data);
    if (tile.is_dense()) return convert_dense(dense, from, tile.size());
    if (has_dense_columns(tile))
      return convert_transposed<T>(dense, tile.columns, from, tile.column_stride, tile.columns, tile.rows);
    for (T* row = dense; row != dense + tile.size(); row += tile.columns, from += tile.row_stride) {
      if (tile.column_stride == 1) {
        convert_dense(row, from, tile.columns);
      } else if (tile.column_stride == 0) {
        std::fill_n(row, tile.columns, convert<T>(*from));
      } else {
        for (int64_t i = 0; i < tile.columns; ++i) row[i] = convert<T>(from[i * tile.column_stride]);
      }
    }
  });
}

template <class T>
void store_tile(void* data, DType dtype, const Tile& tile, const T* dense) {
  visit_dtype(dtype, [dense, data, tile]<class Stored>(Stored) {
    auto* to = static_cast<Stored*>(data);
    if (tile.is_dense()) return convert_dense(to, dense, tile.size());
    if (has_dense_columns(tile))
      return convert_transposed<T>(to, tile.column_stride, dense, tile.columns, tile.rows, tile.columns);
    for (const T* row = dense; row != dense + tile.size(); row += tile.columns, to += tile.row_stride) {
      if (tile.column_stride == 1) {
        convert_dense(to, row, tile.columns);
      } else {
        for (int64_t i = 0; i < tile.columns; ++i) to[i * tile.column_stride] = convert<Stored>(row[i]);
      }
    }
  });
}

template <class T>
Widened<T>::Widened(void* data, DType dtype, int64_t count) : original_(data), dtype_(dtype), count_(count) {
  if (data != nullptr && dtype != kComputeDType<T>) copy_ = Buffer(runtime(), count * sizeof(T));
}

template <class T>
Widened<T> Widened<T>::input(const void* data, DType dtype, int64_t count) {
  Widened result(const_cast<void*>(data), dtype, count);
  if (result.data() == data) return result;
  parallel_for(count, 1, [&](int64_t begin, int64_t end) {
    load_tile(result.data() + begin, advance(data, dtype, begin), dtype, {.columns = end - begin});
  });
  return result;
}

template <class T>
void Widened<T>::commit() const {
  if (data() == original_) return;
  parallel_for(count_, 1, [&](int64_t begin, int64_t end) {
    store_tile(advance(original_, dtype_, begin), dtype_, {.columns = end - begin}, data() + begin);
  });
}

template void load_tile(float*, const void*, DType, const Tile&);
template void load_tile(double*, const void*, DType, const Tile&);
template void load_tile(int64_t*, const void*, DType, const Tile&);
template void store_tile(void*, DType, const Tile&, const float*);
template void store_tile(void*, DType, const Tile&, const double*);
template void store_tile(void*, DType, const Tile&, const int64_t*);
template class Widened<float>;
template class Widened<double>;

}  // namespace lockstep::kernels::cpu
