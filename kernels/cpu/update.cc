#include <algorithm>

#ifdef __AVX__
#include <immintrin.h>
#endif

#include <lockstep/kernels/calls/settle.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/single_thread.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

constexpr int64_t kPiece = 1024;  // converted while it is still in the L1 cache

/// Calls `body(T{}, chunk's number, chunk, slot)` for every chunk, in parallel.
template <class Body>
void for_each_chunk(const SlotTable& table, const Body& body) {
  if (table.chunks == 0) return;
  parallel_for(table.chunks, std::max(kPiece, find_chunk(table, 0).size), [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) {
      const Chunk chunk = find_chunk(table, number);
      const Slot& slot = table.slots[chunk.slot];
      visit_real(slot.dtype, [&](auto zero) { body(zero, number, chunk, slot); });
    }
  });
}

template <class T>
double norm_of(const T* values, int64_t count) {
  // Independent lanes vectorise, and hide the latency of the additions.
  constexpr int kLanes = 32;
  double lanes[kLanes] = {};
  int64_t i = 0;
  if constexpr (std::is_same_v<T, float>) {
    for (; i + kLanes <= count; i += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane)
        lanes[lane] += double{values[i + lane]} * double{values[i + lane]};
    }
  }
  SumOfSquares sum{};
  for (; i < count; ++i) sum.add(values[i]);
  for (const double lane : lanes) sum.ordinary += lane;
  return sum.root();
}

/// Writes a piece of the 16-bit copy. An ordinary store first reads the line that it replaces, which for
/// a tensor too large to stay in cache is wasted traffic, so those are written around the cache.
template <class T>
void write_copy(const Slot& slot, int64_t begin, int64_t count, const T* weights) {
  void* out = advance(slot.copy, slot.copy_dtype, begin);
#ifdef __AVX__
  constexpr int64_t kSmallestStreamed = 1 << 19;
  if (slot.numel >= kSmallestStreamed && count == kPiece &&
      reinterpret_cast<uintptr_t>(out) % sizeof(__m256i) == 0) {
    __m256i converted[kPiece * sizeof(Half) / sizeof(__m256i)];
    store_tile(converted, slot.copy_dtype, {.columns = count}, weights);
    auto* next = static_cast<__m256i*>(out);
    for (const __m256i& part : converted) _mm256_stream_si256(next++, part);
    return;
  }
#endif
  store_tile(out, slot.copy_dtype, {.columns = count}, weights);
}

/// Makes stores around the cache visible to other threads.
void finish_copies() {
#ifdef __AVX__
  _mm_sfence();
#endif
}

template <int Moments, class T, bool Guarded = false>
void update_piece(const Coefficients<T> c, const Slot& slot, int64_t begin, int64_t end) {
  const T* grad = static_cast<const T*>(slot.grad);
  T* weight = static_cast<T*>(slot.weight);
  T* first = static_cast<T*>(slot.first_moment);
  T* second = static_cast<T*>(slot.second_moment);
#pragma omp simd
  for (int64_t i = begin; i < end; ++i) {
    T w = weight[i];
    T m = Moments > 0 ? first[i] : 0;
    T v = Moments > 1 ? second[i] : 0;
    update_element<Moments, Guarded>(c, grad[i], w, m, v);
    weight[i] = w;
    if constexpr (Moments > 0) first[i] = m;
    if constexpr (Moments > 1) second[i] = v;
  }
  if (slot.copy != nullptr) write_copy(slot, begin, end - begin, weight + begin);
}

}  // namespace
}  // namespace cpu

void Accumulate::on_cpu() const {
  cpu::visit_real(incoming_dtype, [&]<class T>(T) {
    const T factor = accumulation_factor<T>(*this);
    cpu::parallel_for(ceil_div(numel, cpu::kPiece), cpu::kPiece, [&](int64_t begin, int64_t end) {
      alignas(64) T scratch[cpu::kPiece];
      for (int64_t at = begin * cpu::kPiece; at < end * cpu::kPiece; at += cpu::kPiece) {
        const int64_t count = std::min(cpu::kPiece, numel - at);
        const T* in = cpu::view_tile(scratch, advance(incoming, incoming_dtype, at), incoming_dtype,
                                     {.columns = count});
        T* out = static_cast<T*>(grad) + at;
        if (overwrite) {
          std::transform(in, in + count, out, [factor](T g) { return weighted(g, factor); });
        } else {
          std::transform(in, in + count, out, out,
                         [factor](T g, T sum) { return sum + weighted(g, factor); });
        }
      }
    });
  });
}

void ChunkNorms::on_cpu() const {
  cpu::for_each_chunk(table, [&]<class T>(T, int64_t number, const Chunk& chunk, const Slot& slot) {
    const double norm = cpu::norm_of(static_cast<const T*>(slot.grad) + chunk.begin, chunk.size);
    table.chunk_norms[number] = true_norm(norm, slot);
  });
}

void Settle::on_cpu() const { settle_step(cpu::SingleThread{}, *this); }

void ApplyUpdate::on_cpu() const {
  cpu::for_each_chunk(table, [&]<class T>(T, int64_t number, const Chunk& chunk, const Slot& slot) {
    const Coefficients<T> c = narrow<T>(coefficients[chunk.slot]);
    if (!c.active) return;
    // In a vectorised loop, the guard would cost every element a second root.
    const bool guarded = table.chunk_norms[number] > kHarmlessNorm;
    const auto adam = guarded ? cpu::update_piece<2, T, true> : cpu::update_piece<2, T>;
    const auto update = slot.second_moment != nullptr  ? adam
                        : slot.first_moment != nullptr ? cpu::update_piece<1, T>
                                                       : cpu::update_piece<0, T>;
    const int64_t end = chunk.begin + chunk.size;
    for (int64_t at = chunk.begin; at < end; at += cpu::kPiece)
      update(c, slot, at, std::min(end, at + cpu::kPiece));
    cpu::finish_copies();
  });
}

void Clip::on_cpu() const {
  settle_clip(cpu::SingleThread{}, *this);
  if (*factor == 1) return;
  cpu::for_each_chunk(table, [&]<class T>(T, int64_t /*number*/, const Chunk& chunk, const Slot& slot) {
    T* grad = static_cast<T*>(slot.grad) + chunk.begin;
    std::transform(grad, grad + chunk.size, grad, [by = static_cast<T>(*factor)](T g) { return g * by; });
  });
}

}  // namespace lockstep::kernels
