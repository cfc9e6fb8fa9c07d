#include <lockstep/core/autograd/leaf.h>
#include <lockstep/core/ops/autocast.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/core/tensor/memory_format.h>
#include <lockstep/core/tensor/narrow_copy.h>
#include <lockstep/core/tensor/op_observer.h>

namespace lockstep::detail {
namespace {

/// The last cast of an op's result. It holds no memory, and serves while some graph has saved the cast.
struct LastCast {
  std::weak_ptr<Node> source;
  uint64_t version = 0;
  DType dtype = DType::F32;
  std::weak_ptr<Storage> values;
};

/// Layers that take the same input in a row, as attention's projections do, share one cast.
Tensor narrow_values(const Tensor& x, DType target) {
  if (Tensor written = narrow_copy_of(x, target); written.defined()) return written;
  thread_local LastCast last;
  const std::shared_ptr<Node>& node = x.impl().node;
  // A checkpoint must see the same work each time that it runs its function.
  const bool may_share = node != nullptr && current_observer == nullptr;
  if (may_share && last.source.lock() == node && last.version == version(x) && last.dtype == target) {
    if (const std::shared_ptr<Storage> values = last.values.lock()) {
      Tensor shared = borrow(values->buffer.data(), x.shape(), target, x.device());
      shared.impl().storage = values;
      return laid_out(shared, format_of(x));
    }
  }
  Tensor cast = allocate_like("autocast", x, target);
  copy_into(cast, x, "autocast");
  if (may_share) last = {node, version(x), target, cast.impl().storage};
  return cast;
}

}  // namespace

Tensor autocast_narrow(const Tensor& x) {
  const DType target = thread_modes.autocast;
  if (!x.defined() || autocast_narrowed(x.dtype()) == x.dtype()) return x;
  Leaf* leaf = leaf_of(x);
  // Each use of a parameter gets a node of its own, so that the gradients of several uses are summed in fp32.
  return record_same_elements("autocast",
                              leaf != nullptr ? leaf->half_copy.get(x, target) : narrow_values(x, target), x);
}

}  // namespace lockstep::detail
