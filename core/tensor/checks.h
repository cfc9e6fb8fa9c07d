#pragma once

// Argument checks and shape inference that several ops share. Each takes the op's name for its error.

#include <lockstep/core/tensor.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {

/// `dim` as an index from the front. A 0-d tensor accepts 0 and -1. An op that inserts a dimension has
/// one `more` place to choose from.
int wrap_dim(const char* op, int64_t dim, const Shape& shape, int more = 0);

/// The shape that both broadcast to, if there is one.
std::optional<Shape> try_broadcast(const Shape& a, const Shape& b);
bool broadcasts_to(const Shape& shape, const Shape& target);
/// The strides with which `x` is read as if it had the `target` shape.
Shape broadcast_strides(const Tensor& x, const Shape& target);

/// The entries from `begin` up to `end`.
Shape part(const Shape& shape, int begin, int end);
Shape join(Shape front, const Shape& back);

/// The smallest dtype that holds both, by PyTorch's rules.
DType promote(DType a, DType b);
/// 0 for bool, 1 for integers and 2 for floating point.
int category(DType dtype);

/// Refuses negative sizes, and a count of bytes that could overflow.
void check_sizes(const char* op, const Shape& shape);
/// The largest finite value of a floating-point dtype.
double largest_finite(DType dtype);
/// `value` as a floating-point dtype holds it.
double rounded_to(DType dtype, double value);
/// The distance from a floating-point dtype's positive `value` to its next smaller one.
double spacing_below(DType dtype, double value);

/// Refuses a number that is beyond the range of an integer `dtype`, or that is finite and would become
/// infinite. Tensors pass.
void check_fits(const char* op, const TensorOrScalar& value, DType dtype);
/// Refuses a dtype that does not hold every integer from `low` to `high` exactly.
void check_holds_integers(const char* op, int64_t low, int64_t high, DType dtype);
/// Refuses `requires_grad` for a dtype that cannot have it, before the op has drawn or allocated anything.
void check_can_require_grad(const char* op, bool requires_grad, DType dtype);
void check_floating(const char* op, const Tensor& x);
/// These two pass if `b` is undefined.
void check_same_device(const char* op, const Tensor& a, const Tensor& b);
void check_same_dtype_and_device(const char* op, const Tensor& a, const Tensor& b);
/// Passes if `x` is undefined.
void check_shape(const char* op, const char* what, const Tensor& x, const Shape& expected);
void check_probability(const char* op, const char* what, double value);

/// The shortest text that reads back as `value`.
std::string exactly(double value);

/// The first ten, and how many more there are.
std::string list_names(const std::vector<std::string>& names);
std::vector<std::string> names_only_in(const StateDict& these, const StateDict& those);
/// Refuses a state in which a name of `expected` is missing, or that has any other name.
void check_names(const char* op, const StateDict& state, const StateDict& expected);

}  // namespace lockstep::detail
