#pragma once

// Neighbouring elements, moved by one instruction. With one element per load, too few bytes are in flight
// to saturate memory.

#include <type_traits>

#include <lockstep/kernels/cuda/alignment.h>
#include <lockstep/kernels/math/element.h>

namespace lockstep::kernels::cuda {

template <class T>
constexpr int kPackWidth = kPackBytes / sizeof(T);

template <int N>
using Width = std::integral_constant<int, N>;

template <class T, int N>
struct alignas(sizeof(T) * N < kPackBytes ? sizeof(T) * N : kPackBytes) Pack {
  T values[N];

  LOCKSTEP_KERNEL_CODE T& operator[](int i) { return values[i]; }
  LOCKSTEP_KERNEL_CODE T operator[](int i) const { return values[i]; }
};

/// Elements `offset` to `offset + N` of an array of T, in their compute type.
template <class T, int N>
LOCKSTEP_KERNEL_CODE Pack<Compute<T>, N> load_pack(const void* data, int64_t offset) {
  const auto stored = *reinterpret_cast<const Pack<T, N>*>(static_cast<const T*>(data) + offset);
  Pack<Compute<T>, N> pack;
  LOCKSTEP_UNROLL
  for (int k = 0; k < N; ++k) pack[k] = convert<Compute<T>>(stored[k]);
  return pack;
}

/// The same, but copies of `fallback` if `data` is null.
template <class T, int N>
LOCKSTEP_KERNEL_CODE Pack<Compute<T>, N> load_pack_or(const void* data, int64_t offset, Compute<T> fallback) {
  if (data != nullptr) return load_pack<T, N>(data, offset);
  Pack<Compute<T>, N> pack;
  LOCKSTEP_UNROLL
  for (int k = 0; k < N; ++k) pack[k] = fallback;
  return pack;
}

template <class T, class From, int N>
LOCKSTEP_KERNEL_CODE void store_pack(void* data, int64_t offset, const Pack<From, N>& pack) {
  Pack<T, N> stored;
  LOCKSTEP_UNROLL
  for (int k = 0; k < N; ++k) stored[k] = convert<T>(pack[k]);
  *reinterpret_cast<Pack<T, N>*>(static_cast<T*>(data) + offset) = stored;
}

/// Shares `size` elements among `lanes` threads. Calls `body(Width<N>(), offset)` for whole packs if
/// `packed`, and `body(Width<1>(), offset)` for what is left.
template <int N, class Body>
LOCKSTEP_KERNEL_CODE void for_each_pack(int64_t lane, int64_t lanes, int64_t size, bool packed,
                                        const Body& body) {
  const int64_t edge = packed ? size / N * N : 0;
  for (int64_t offset = lane * N; offset < edge; offset += lanes * N) body(Width<N>(), offset);
  for (int64_t offset = edge + lane; offset < size; offset += lanes) body(Width<1>(), offset);
}

/// Calls `body(T{}, Width<N>())` with the type of a floating-point `dtype`, and the widest N for rows of
/// `row_size` elements. Doubles are wide enough alone.
template <class Body>
void visit_rows(DType dtype, int64_t row_size, bool arrays_aligned, const Body& body) {
  visit_floating(dtype, [&]<class T>(T zero) {
    if constexpr (!std::is_same_v<T, double>) {
      if (arrays_aligned && row_size % kPackWidth<T> == 0) return body(zero, Width<kPackWidth<T>>());
    }
    body(zero, Width<1>());
  });
}

/// Whether `dtype` is one of the three that are computed in float.
constexpr bool computes_in_float(DType dtype) { return compute_dtype(dtype) == DType::F32; }

/// Calls `body(T{})` with the type that stores such a dtype.
template <class Body>
void visit_narrow(DType dtype, const Body& body) {
  if (dtype == DType::F32) return body(float{});
  return dtype == DType::F16 ? body(Half{}) : body(BFloat16{});
}

/// `load_pack` for such a dtype. All threads take the same branch, which costs little beside the load.
template <int N>
LOCKSTEP_KERNEL_CODE Pack<float, N> load_narrow(const void* data, DType dtype, int64_t offset) {
  if (dtype == DType::F32) return load_pack<float, N>(data, offset);
  return dtype == DType::F16 ? load_pack<Half, N>(data, offset) : load_pack<BFloat16, N>(data, offset);
}

template <int N>
LOCKSTEP_KERNEL_CODE void store_narrow(void* data, DType dtype, int64_t offset, const Pack<float, N>& pack) {
  if (dtype == DType::F32) return store_pack<float>(data, offset, pack);
  dtype == DType::F16 ? store_pack<Half>(data, offset, pack) : store_pack<BFloat16>(data, offset, pack);
}

}  // namespace lockstep::kernels::cuda
