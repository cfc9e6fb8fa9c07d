#pragma once

#include <lockstep/kernels/calls/map.h>
#include <lockstep/kernels/math/formulas.h>

namespace lockstep::kernels::cuda {

/// Runs `call` with 16-byte accesses and returns true, if its layout and dtypes allow that.
bool try_map_packed(const Map& call, const Stream& stream);
/// The same with four elements per access, for mixed dtypes and for arrays whose rows are dense or broadcast.
bool try_map_rows(const Map& call, const Stream& stream);
/// Runs any `call`.
void map_strided(const Map& call, const Stream& stream);

/// An array that the backend itself copies or adds to. Strides count elements.
template <class Data>
struct Strided {
  Data* data;
  DType dtype;
  Shape strides;
};

/// to = from, for floating-point arrays.
void copy(Stream& stream, const Shape& shape, const Strided<void>& to, const Strided<const void>& from);
/// to += from, likewise.
void add(Stream& stream, const Shape& shape, const Strided<void>& to, const Strided<const void>& from);

}  // namespace lockstep::kernels::cuda
