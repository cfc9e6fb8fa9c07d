#include <mutex>

#include <lockstep/core/tensor/map.h>
#include <lockstep/core/tensor/snapshot.h>

namespace lockstep::detail {

Tensor snapshot_of(const Tensor& x) {
  if (!x.defined()) return {};
  auto impl = std::make_shared<TensorImpl>(x.impl());
  static constinit std::mutex mutex;  // threads may read one mask at once
  const std::lock_guard lock(mutex);
  std::vector<std::weak_ptr<TensorImpl>>& snapshots = impl->storage->snapshots;
  if (snapshots.size() == snapshots.capacity())
    std::erase_if(snapshots, [](const std::weak_ptr<TensorImpl>& each) { return each.expired(); });
  snapshots.push_back(impl);
  return Tensor(std::move(impl));
}

void preserve_snapshots(const char* op, const Tensor& x) {
  Storage& storage = *x.impl().storage;
  // One at a time, so that the others are still listed if a copy runs out of memory.
  for (; !storage.snapshots.empty(); storage.snapshots.pop_back()) {
    const Tensor snapshot(storage.snapshots.back().lock());
    if (!snapshot.defined()) continue;
    const Tensor copy = allocate(op, snapshot.shape(), snapshot.dtype(), snapshot.device());
    copy_into(copy, snapshot);
    version(copy) = storage.version;
    copy.impl().node = snapshot.impl().node;
    snapshot.impl() = copy.impl();
  }
}

}  // namespace lockstep::detail
