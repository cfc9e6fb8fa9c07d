#pragma once

// What every `load_state_dict` checks of a value before it takes it.

#include <string>
#include <tuple>
#include <vector>

#include <lockstep/core/tensor.h>

namespace lockstep::detail {

/// Refuses `saved` unless it is defined and has that shape, and `dtype` holds its values: exactly if that is
/// bool or an integer, and else up to rounding. It reads the values only if their dtype is another.
void check_loadable(const char* op, const std::string& what, const Tensor& saved, const Shape& shape,
                    DType dtype);

/// A checked scalar.
int64_t load_integer(const char* op, const std::string& what, const Tensor& saved);

/// Equal for tensors that are the same elements in the same order, as tied ones are.
using TensorIdentity = std::tuple<const void*, const void*, DType, std::vector<int64_t>>;
TensorIdentity identity_of(const Tensor& tensor);

}  // namespace lockstep::detail
