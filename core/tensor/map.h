#pragma once

// Running elementwise formulas on tensors. Nothing here is recorded.

#include <lockstep/core/tensor/modes.h>
#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/kernels/math/formulas.h>

namespace lockstep::detail {

namespace formula = kernels::formula;

/// A 0-d CPU tensor may join tensors on any device, as in PyTorch.
inline bool is_host_scalar(const Tensor& tensor) { return tensor.dim() == 0 && tensor.device().is_cpu(); }

/// The dtype that PyTorch gives a mix of operands. Scalars and 0-d tensors can raise the category (from
/// integer to floating point, say), but not the width.
DType result_type(Operands operands);

/// Writes a formula's result, computed as for `dtype`, into `out`. The operands must broadcast to it and
/// not partly overlap it.
void map_into(const char* op, int formula, const Tensor& out, Operands operands, DType dtype);
Tensor map(const char* op, int formula, formula::Kind kind, Operands operands, std::optional<DType> dtype);

template <class F>
void map_into(const char* op, const Tensor& out, Operands operands, DType dtype) {
  map_into(op, formula::Formulas::index_of<F>(), out, operands, dtype);
}

/// A new tensor of the broadcast shape, in `dtype` or else the promoted one.
template <class F>
Tensor map(const char* op, Operands operands, std::optional<DType> dtype = {}) {
  return map(op, formula::Formulas::index_of<F>(), F::kKind, operands, dtype);
}

inline void copy_into(const Tensor& out, const TensorOrScalar& source, const char* op = "copy_") {
  map_into<formula::Copy>(
      op, out, {source}, source.is_scalar() && is_floating_point(out.dtype()) ? out.dtype() : source.dtype());
}

}  // namespace lockstep::detail
