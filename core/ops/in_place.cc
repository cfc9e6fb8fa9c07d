#include <lockstep/core/autograd/anomaly.h>
#include <lockstep/core/ops/in_place.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/core/tensor/op_observer.h>
#include <lockstep/core/tensor/snapshot.h>

namespace lockstep {

using namespace detail;

namespace {

/// A source that shares memory with the destination in another layout would be read after it was written.
TensorOrScalar unaliased(const TensorOrScalar& source, const Tensor& destination) {
  const Tensor& tensor = source.tensor();
  if (!tensor.defined() || tensor.impl().storage != destination.impl().storage) return source;
  const bool in_step = data(tensor) == data(destination) && tensor.shape() == destination.shape() &&
                       tensor.strides() == destination.strides();
  return in_step ? tensor : tensor.clone();
}

/// Before the write is counted, or a refused one would still invalidate every graph that has saved the
/// tensor.
void check_source_device(const char* op, const Tensor& destination, const TensorOrScalar& source) {
  if (!source.is_scalar() && !is_host_scalar(source.tensor()))
    check_same_device(op, destination, source.tensor());
}

/// x = F(x, others...).
template <class F, class... Others>
Tensor update(const char* op, const Tensor& x, const Others&... others) {
  DType dtype = result_type({x, others...});
  if (F::kKind == formula::Kind::Real && !is_floating_point(dtype)) dtype = DType::F32;
  if (category(dtype) > category(x.dtype()))
    fail(op, ": the result is ", dtype, ", which a tensor of ", x.dtype(), " cannot hold");
  (check_source_device(op, x, others), ...);
  begin_write(op, x, {others...});
  const Tensor before = checks_ops() ? x.detach().clone() : Tensor();
  map_into<F>(op, x, {x, unaliased(others, x)...}, dtype);
  if (before.defined()) check_result(op, x, Operands{before, others...});
  return x;
}

}  // namespace

void detail::check_writable(const char* op, const Tensor& destination) {
  const TensorImpl& impl = destination.impl();
  if (impl.storage->read_only)
    fail(op, ": the gradient of a weighted backward is a read-only copy; change it with set_grad()");
  for (int d = 0; d < impl.shape.size(); ++d) {
    if (impl.strides[d] == 0 && impl.shape[d] > 1)
      fail(op, ": elements of this expanded tensor share their memory; clone() it first");
  }
}

void detail::begin_write(const char* op, const Tensor& destination, Operands sources) {
  const TensorImpl& impl = destination.impl();
  bool in_graph = destination.requires_grad() || (impl.base.defined() && impl.base.requires_grad());
  for (const TensorOrScalar& source : sources) {
    if (source.is_scalar()) continue;
    in_graph = in_graph || source.tensor().requires_grad();
    if (!broadcasts_to(source.tensor().shape(), impl.shape))
      fail(op, ": cannot broadcast ", source.tensor().shape(), " to ", impl.shape);
  }
  if (in_graph && thread_modes.grad) {
    fail(op,
         ": an in-place write cannot be differentiated, and the destination, its base or a source requires a "
         "gradient; use the op that returns a new tensor, or write under NoGrad");
  }
  check_writable(op, destination);
  if (current_observer != nullptr) current_observer->check_write(op, destination);
  preserve_snapshots(op, destination);
  ++version(destination);
}

Tensor Tensor::copy_(const Tensor& source) const {
  begin_write("copy_", *this, {source});
  copy_into(*this, unaliased(source.to(device()), *this));
  return *this;
}

Tensor Tensor::fill_(const TensorOrScalar& value) const {
  if (!value.is_scalar() && value.tensor().dim() != 0)
    fail("fill_: the value has shape ", value.tensor().shape(), "; use copy_()");
  check_fits("fill_", value, dtype());
  check_source_device("fill_", *this, value);
  begin_write("fill_", *this, {value});
  copy_into(*this, unaliased(value, *this));
  return *this;
}

Tensor Tensor::zero_() const { return fill_(0); }
Tensor Tensor::add_(const TensorOrScalar& other) const { return update<formula::Add>("add_", *this, other); }
Tensor Tensor::sub_(const TensorOrScalar& other) const { return update<formula::Sub>("sub_", *this, other); }
Tensor Tensor::mul_(const TensorOrScalar& other) const { return update<formula::Mul>("mul_", *this, other); }
Tensor Tensor::div_(const TensorOrScalar& other) const { return update<formula::Div>("div_", *this, other); }

Tensor Tensor::clamp_(const TensorOrScalar& min, const TensorOrScalar& max) const {
  if (!min.defined() && !max.defined()) fail("clamp_: give at least one bound");
  if (!max.defined()) return update<formula::Maximum>("clamp_", *this, min);
  if (!min.defined()) return update<formula::Minimum>("clamp_", *this, max);
  return update<formula::Clamp>("clamp_", *this, min, max);
}

}  // namespace lockstep
