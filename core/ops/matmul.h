#pragma once

#include <lockstep/core/tensor.h>

namespace lockstep::detail {

/// A [rows, columns] or [batch, rows, columns] tensor, perhaps standing for its transpose.
struct Factor {
  Tensor tensor;
  bool transposed = false;

  int64_t rows() const { return tensor.size(transposed ? -1 : -2); }
  int64_t columns() const { return tensor.size(transposed ? -2 : -1); }
};

struct ProductOptions {
  Tensor bias = {};  ///< only for a result in the factors' dtype
  bool accumulate = false;
};

/// Writes a * b to `out`, whose rows are dense, and whose dtype is the factors' or their compute type. No
/// size is zero. It is not recorded.
void multiply_into(const char* op, const Tensor& out, Factor a, Factor b, const ProductOptions& options = {});

/// a * b + bias in the factors' dtype, recorded. The bias may be wider; it is rounded, but its gradient is
/// not.
Tensor product(const char* op, const Factor& a, const Factor& b, const Tensor& bias = {});

/// Refuses arguments that `linear` would.
void check_linear(const char* op, const Tensor& x, const Tensor& weight, const Tensor& bias);

/// The arguments of a linear layer, checked, and in the autocast dtype. See `product` for the bias.
struct LinearArguments {
  LinearArguments(const char* op, const Tensor& x, const Tensor& given_weight, const Tensor& given_bias);

  /// The layer's result, recorded.
  Tensor apply(const char* op, bool differentiates_bias = true) const;

  Tensor input;
  Tensor weight;
  Tensor bias;
};

}  // namespace lockstep::detail
