#include <algorithm>
#include <array>
#include <cfloat>
#include <charconv>
#include <cmath>

#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/math/element.h>

namespace lockstep::detail {
namespace {

/// Of a floating-point dtype, as `std::numeric_limits` counts them.
struct Format {
  int digits;
  int min_exponent;
  double largest;
};

Format format_of(DType dtype) {
  if (dtype == DType::F16) return {11, -13, 65504};
  if (dtype == DType::BF16) return {8, FLT_MIN_EXP, 0x1.FEp127};
  if (dtype == DType::F32) return {FLT_MANT_DIG, FLT_MIN_EXP, FLT_MAX};
  return {DBL_MANT_DIG, DBL_MIN_EXP, DBL_MAX};
}

}  // namespace

int wrap_dim(const char* op, int64_t dim, const Shape& shape, int more) {
  const int bound = std::max(shape.size() + more, 1);
  if (dim < -bound || dim >= bound)
    fail(op, ": dimension ", dim, " is out of range for ", shape, "; it must be ", -bound, " to ", bound - 1);
  return static_cast<int>(dim < 0 ? dim + bound : dim);
}

std::optional<Shape> try_broadcast(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (int d = 0; d < shorter.size(); ++d) {
    int64_t& size = result[result.size() - shorter.size() + d];
    if (size == 1) size = shorter[d];
    if (shorter[d] != size && shorter[d] != 1) return std::nullopt;
  }
  return result;
}

bool broadcasts_to(const Shape& shape, const Shape& target) {
  return shape.size() <= target.size() &&
         std::equal(shape.begin(), shape.end(), target.end() - shape.size(),
                    [](int64_t from, int64_t to) { return from == to || from == 1; });
}

Shape broadcast_strides(const Tensor& x, const Shape& target) {
  const Shape& shape = x.shape();
  const Shape& own = x.strides();
  Shape strides = target;
  const int added = target.size() - shape.size();
  for (int d = 0; d < target.size(); ++d)
    strides[d] = d >= added && shape[d - added] == target[d] ? own[d - added] : 0;
  return strides;
}

Shape part(const Shape& shape, int begin, int end) {
  Shape result;
  for (int d = begin; d < end; ++d) result.push_back(shape[d]);
  return result;
}

Shape join(Shape front, const Shape& back) {
  for (const int64_t size : back) front.push_back(size);
  return front;
}

DType promote(DType a, DType b) {
  const auto [narrow, wide] = std::minmax(a, b);
  return narrow == DType::F16 && wide == DType::BF16 ? DType::F32 : wide;
}

int category(DType dtype) { return is_floating_point(dtype) ? 2 : dtype == DType::Bool ? 0 : 1; }

void check_sizes(const char* op, const Shape& shape) {
  int64_t bytes = 2 * sizeof(double);
  for (const int64_t size : shape) {
    if (size < 0) fail(op, ": the shape ", shape, " has a negative size");
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes))
      fail(op, ": the shape ", shape, " has too many elements");
  }
}

double largest_finite(DType dtype) { return format_of(dtype).largest; }

double rounded_to(DType dtype, double value) {
  return kernels::visit_dtype(
      dtype, [&]<class T>(T) { return kernels::convert<double>(kernels::convert<T>(value)); });
}

double spacing_below(DType dtype, double value) {
  int exponent = 0;
  if (std::frexp(value, &exponent) == 0.5) --exponent;
  const Format format = format_of(dtype);
  return std::ldexp(
      1.0, (value == 0 ? format.min_exponent : std::max(exponent, format.min_exponent)) - format.digits);
}

void check_holds_integers(const char* op, int64_t low, int64_t high, DType dtype) {
  if (category(dtype) == 1) {
    for (const int64_t bound : {low, high}) check_fits(op, bound, dtype);
    return;
  }
  const int64_t most = dtype == DType::Bool ? 1 : int64_t{1} << format_of(dtype).digits;
  const int64_t least = dtype == DType::Bool ? 0 : -most;
  if (low < least || high > most)
    fail(op, ": ", dtype, " holds the integers from ", least, " to ", most, ", but not all from ", low,
         " to ", high, "; use a wider dtype");
}

void check_can_require_grad(const char* op, bool requires_grad, DType dtype) {
  if (requires_grad && !is_floating_point(dtype))
    fail(op, ": requires_grad needs a floating-point dtype, got ", dtype);
}

void check_fits(const char* op, const TensorOrScalar& value, DType dtype) {
  if (value.is_scalar() && is_floating_point(dtype) && std::isfinite(value.real()) &&
      std::isinf(rounded_to(dtype, value.real())))
    fail(op, ": ", value.real(), " does not fit into ", dtype, ", which ends at ", largest_finite(dtype));
  if (!value.is_scalar() || category(dtype) != 1 || (dtype == DType::I64 && value.dtype() == DType::I64))
    return;
  const double end = dtype == DType::U8 ? 0x1p8 : dtype == DType::I32 ? 0x1p31 : 0x1p63;
  if (!(value.real() >= (dtype == DType::U8 ? 0 : -end) && value.real() < end))
    fail(op, ": ", value.real(), " does not fit into ", dtype);
}

void check_floating(const char* op, const Tensor& x) {
  if (!is_floating_point(x.dtype()))
    fail(op, ": needs a floating-point tensor, got ", x.dtype(), "; convert it with to()");
}

void check_same_device(const char* op, const Tensor& a, const Tensor& b) {
  if (b.defined() && a.device() != b.device())
    fail(op, ": got tensors on ", a.device(), " and ", b.device(), "; move one with to()");
}

void check_same_dtype_and_device(const char* op, const Tensor& a, const Tensor& b) {
  check_same_device(op, a, b);
  if (b.defined() && a.dtype() != b.dtype())
    fail(op, ": got ", a.dtype(), " and ", b.dtype(), " tensors; convert one with to()");
}

void check_shape(const char* op, const char* what, const Tensor& x, const Shape& expected) {
  if (x.defined() && x.shape() != expected)
    fail(op, ": ", what, " has shape ", x.shape(), ", but ", expected, " is needed");
}

void check_probability(const char* op, const char* what, double value) {
  if (!(value >= 0 && value <= 1)) fail(op, ": ", what, " must be between 0 and 1, got ", value);
}

std::string exactly(double value) {
  std::array<char, 32> text{};
  return {text.data(),
          std::to_chars(text.data(), text.data() + text.size(), value, std::chars_format::general).ptr};
}

std::string list_names(const std::vector<std::string>& names) {
  const size_t listed = std::min<size_t>(names.size(), 10);
  std::string list;
  for (size_t i = 0; i < listed; ++i) list += (i == 0 ? "" : ", ") + names[i];
  return listed < names.size() ? concat(list, " and ", names.size() - listed, " more") : list;
}

std::vector<std::string> names_only_in(const StateDict& these, const StateDict& those) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : these) {
    if (!those.contains(name)) names.push_back(name);
  }
  return names;
}

void check_names(const char* op, const StateDict& state, const StateDict& expected) {
  const std::string missing = list_names(names_only_in(expected, state));
  const std::string unexpected = list_names(names_only_in(state, expected));
  if (missing.empty() && unexpected.empty()) return;
  fail(op, ": the names do not match", missing.empty() ? "" : "; missing: ", missing,
       unexpected.empty() ? "" : "; unexpected: ", unexpected);
}

}  // namespace lockstep::detail
