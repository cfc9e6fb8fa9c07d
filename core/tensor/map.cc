#include <algorithm>
#include <cmath>

#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/core/tensor/memory_format.h>
#include <lockstep/core/tensor/op_observer.h>
#include <lockstep/kernels/calls/map.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep::detail {
namespace {

kernels::Map::Input constant(const TensorOrScalar& value) {
  if (value.is_scalar()) return {.real = value.real(), .integer = value.integer()};
  const Tensor& tensor = value.tensor();
  return {.real = kernels::load<double>(data(tensor), tensor.dtype(), 0),
          .integer = kernels::load<int64_t>(data(tensor), tensor.dtype(), 0)};
}

/// Whether `value` is so large or so small that it would become infinite or 0 as `rounded`.
bool is_lost(double value, double rounded) {
  return std::isinf(rounded) != std::isinf(value) || (rounded == 0) != (value == 0);
}

/// A number or a 0-d tensor as `dtype` holds it, so that `x == 0.1` finds the elements that were set to 0.1.
TensorOrScalar rounded(const TensorOrScalar& value, DType dtype) {
  if (!is_floating_point(dtype)) return value;
  if (!value.is_scalar()) return value.tensor().dim() == 0 ? value.tensor().detach().to(dtype) : value;
  const double held = rounded_to(dtype, value.real());
  return is_lost(value.real(), held) ? value : held;
}

using MapStrides = std::array<const Shape*, 1 + kernels::Map::kMaxInputs>;

/// Follows the memory of the first array, so that arrays which share any dense order make one long row.
decltype(kernels::Map::walk) walk_in_output_order(const Shape& shape, MapStrides strides) {
  Dims order;
  for (int d = 0; d < shape.size(); ++d) order.push_back(d);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int64_t d) { return (*strides[0])[static_cast<int>(d)]; });
  const auto reordered = [&](const Shape& values) {
    Shape result;
    for (const int64_t d : order) result.push_back(values[static_cast<int>(d)]);
    return result;
  };
  std::array<Shape, 1 + kernels::Map::kMaxInputs> sorted;
  for (size_t a = 0; a < strides.size(); ++a) {
    if (strides[a] != nullptr) strides[a] = &(sorted[a] = reordered(*strides[a]));
  }
  return {reordered(shape), strides};
}

}  // namespace

DType result_type(Operands operands) {
  std::optional<DType> tiers[3];  // tensors with dimensions, 0-d tensors, numbers
  for (const TensorOrScalar& operand : operands) {
    std::optional<DType>& tier = tiers[operand.is_scalar() ? 2 : operand.tensor().dim() == 0 ? 1 : 0];
    const DType dtype =
        operand.is_scalar() && is_floating_point(operand.dtype()) ? DType::F32 : operand.dtype();
    tier = promote(tier.value_or(dtype), dtype);
  }
  std::optional<DType> result;
  for (const std::optional<DType>& tier : tiers) {
    if (tier && (!result || category(*tier) > category(*result))) result = tier;
  }
  return *result;
}

void map_into(const char* op, int formula, const Tensor& out, Operands operands, DType dtype) {
  const TensorImpl& result = out.impl();
  kernels::Map call{.formula = formula,
                    .compute = kernels::compute_dtype(dtype),
                    .out = data(out),
                    .out_dtype = result.dtype};
  Shape stretched[kernels::Map::kMaxInputs];
  MapStrides strides{&result.strides};
  for (size_t k = 0; k < operands.size(); ++k) {
    const TensorOrScalar& operand = operands.begin()[k];
    if (operand.is_scalar() || is_host_scalar(operand.tensor())) {
      call.inputs[k] = constant(operand);
      // 1e-30 * 1e40 fits a float, though 1e40 does not.
      const double real = call.inputs[k].real;
      if (call.compute == DType::F32 && is_lost(real, static_cast<float>(real))) call.compute = DType::F64;
      continue;
    }
    const TensorImpl& input = operand.tensor().impl();
    check_same_device(op, out, operand.tensor());
    call.inputs[k] = {.data = data(operand.tensor()), .dtype = input.dtype};
    strides[1 + k] = input.shape == result.shape
                         ? &input.strides
                         : &(stretched[k] = broadcast_strides(operand.tensor(), result.shape));
  }
  if (out.numel() == 0) return;
  call.walk = result.contiguous ? decltype(call.walk)(result.shape, strides)
                                : walk_in_output_order(result.shape, strides);
  kernels::dispatch(op, result.device, call);
}

Tensor map(const char* op, int formula, formula::Kind kind, Operands operands, std::optional<DType> dtype) {
  Shape shape;
  Device device;
  for (const TensorOrScalar& operand : operands) {
    if (operand.is_scalar()) continue;
    if (!operand.defined()) fail(op, ": an argument is an undefined tensor");
    const TensorImpl& input = operand.tensor().impl();
    const std::optional<Shape> common = try_broadcast(shape, input.shape);
    if (!common) {
      fail(op, ": cannot broadcast ", shape, " with ", input.shape,
           "; sizes must be equal or 1, counting from the end");
    }
    shape = *common;
    if (device.is_cpu()) device = input.device;
  }
  note_reads(operands);
  if (!dtype) dtype = result_type(operands);
  if (kind == formula::Kind::Real && !is_floating_point(*dtype)) dtype = DType::F32;
  Tensor out = allocate(op, shape, kind == formula::Kind::Predicate ? DType::Bool : *dtype, device,
                        format_among(operands, shape));
  if (kind == formula::Kind::Predicate) {
    map_into(op, formula, out, {rounded(operands.begin()[0], *dtype), rounded(operands.begin()[1], *dtype)},
             *dtype);
  } else {
    map_into(op, formula, out, operands, *dtype);
  }
  return out;
}

}  // namespace lockstep::detail
