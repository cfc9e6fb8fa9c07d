#include <lockstep/core/autograd/leaf.h>
#include <lockstep/core/autograd/replay_hooks.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/core/tensor/memory_format.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep::detail {

Tensor HalfCopy::get(const Tensor& parameter, DType dtype) {
  const std::lock_guard lock(mutex_);
  note_copy(parameter);
  const bool fresh = !values_.defined() || values_.dtype() != dtype;
  if (fresh) {
    values_ = allocate_like("autocast", parameter, dtype);
    // To an activation checkpoint it is always new: that checks the parameter's version instead.
    values_.impl().storage->epoch = UINT64_MAX;
  }
  if (fresh || version_ != version(parameter)) {
    copy_into(values_, parameter, "autocast");
    ++version(values_);
    version_ = version(parameter);
  }
  return values_.detach();
}

void Leaf::clear_grad() {
  note_leaf(*this, LeafUse::Gradient);
  // Freezing one parameter does not end the accumulation for the others.
  gradient.clear(/*ends_accumulation=*/trainable());
  // The next forward can use a large buffer's memory, unless a bucket or the device depends on its address.
  constexpr size_t kSmallestReleased = 1 << 20;
  const Tensor& buffer = gradient.values();
  if (reducer == nullptr && !kernels::needs_stable_addresses(device) && buffer.defined() &&
      byte_size(buffer) >= kSmallestReleased)
    gradient.release_buffer();
}

void Leaf::zero_grad() {
  if (LossScale* scale = gradient.scale_without_step()) {
    const bool was_updated = was_written_since_backward();
    if (gradient.joint_norms().defined()) scale->settle_without_step(gradient.joint_norms(), was_updated);
    scale->settle_without_step(gradient.values(), was_updated);
  }
  clear_grad();
}

void Leaf::check_not_spoiled(const char* op) const {
  if (!gradient.is_spoiled()) return;
  if (gradient.has_lost_pieces()) {
    fail(op, ": this rank has only its share of the gradient of ", describe("a tensor"),
         ", and the other shares went ",
         "with their DataParallel or were cleared; call zero_grad() on all ranks and compute it again");
  }
  fail(op, ": the gradient of ", describe("a tensor"),
       " comes from a backward that failed part of the way; call zero_grad() and compute it again");
}

uint64_t Leaf::values_version() const {
  const std::shared_ptr<Storage> values = storage.lock();
  return values ? values->version : version_at_backward;
}

Reducer* reducer_of(const char* op, std::span<Leaf* const> leaves) {
  const Leaf* first = nullptr;
  for (const Leaf* leaf : leaves) {
    if (leaf->reducer == nullptr) continue;
    if (first == nullptr) first = leaf;
    if (leaf->reducer != first->reducer) {
      fail(op, ": ", first->describe("one parameter"), " and ", leaf->describe("another"),
           " are under different process groups; give their DataParallel objects the same one");
    }
  }
  return first != nullptr ? first->reducer : nullptr;
}

void relocate(const Tensor& tensor, Device device, DType dtype, bool to_contiguous) {
  if (tensor.device() == device && tensor.dtype() == dtype && !to_contiguous) return;
  kernels::refuse_in_capture("Module::to");
  const auto modes = plain_modes();
  TensorImpl moved = (to_contiguous ? tensor.contiguous() : tensor).to(device).to(dtype).impl();
  ++tensor.impl().storage->relocations;
  moved.storage->version = version(tensor) + 1;  // so that a graph which saved the tensor notices
  moved.node = tensor.impl().node;
  moved.opted_in = tensor.impl().opted_in;
  if (Leaf* leaf = leaf_of(tensor)) {
    leaf->device = device;
    leaf->dtype = dtype;
    if (moved.contiguous) leaf->format = MemoryFormat::Contiguous;
    leaf->storage = moved.storage;
    leaf->gradient.relocate();
    leaf->half_copy.drop();
  }
  tensor.impl() = std::move(moved);
}

}  // namespace lockstep::detail
