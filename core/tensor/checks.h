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
/// Refuses a number that an integer `dtype` cannot hold. Tensors pass.
void check_fits(const char* op, const TensorOrScalar& value, DType dtype);
void check_floating(const char* op, const Tensor& x);
/// These two pass if `b` is undefined.
void check_same_device(const char* op, const Tensor& a, const Tensor& b);
void check_same_dtype_and_device(const char* op, const Tensor& a, const Tensor& b);
/// Passes if `x` is undefined.
void check_shape(const char* op, const char* what, const Tensor& x, const Shape& expected);
void check_probability(const char* op, const char* what, double value);

/// The shortest text that reads back as `value`.
std::string exactly(double value);

/// Refuses a state in which a name of `expected` is missing, or that has any other name.
void check_names(const char* op, const StateDict& state, const StateDict& expected);

}  // namespace lockstep::detail
