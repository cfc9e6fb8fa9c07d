#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/loading.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/modes.h>
#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {

void check_loadable(const char* op, const std::string& what, const Tensor& saved, const Shape& shape,
                    DType dtype) {
  if (!saved.defined()) fail(op, ": ", what, " is an undefined tensor");
  check_shape(op, what.c_str(), saved, shape);
  const DType from = saved.dtype();
  const bool is_real = is_floating_point(dtype);
  if (from == dtype || (is_real && is_floating_point(from) && largest_finite(from) < largest_finite(dtype)))
    return;

  const auto modes = plain_modes();
  const Tensor converted = saved.to(dtype);
  const Tensor lost = is_real ? isfinite(converted) != isfinite(saved) : converted.to(from) != saved;
  if (!lost.any().item<bool>()) return;
  fail(op, ": ", what, " has the value ", saved.flatten()[lost.argmax().item<int64_t>()].item(), ", which ",
       dtype, " cannot hold; load it into a wider dtype, or convert it first");
}

int64_t load_integer(const char* op, const std::string& what, const Tensor& saved) {
  check_loadable(op, what, saved, {}, DType::I64);
  return saved.item<int64_t>();
}

TensorIdentity identity_of(const Tensor& tensor) {
  std::vector<int64_t> layout(tensor.shape().begin(), tensor.shape().end());
  layout.insert(layout.end(), tensor.strides().begin(), tensor.strides().end());
  return {tensor.impl().storage.get(), data(tensor), tensor.dtype(), layout};
}

}  // namespace lockstep::detail
