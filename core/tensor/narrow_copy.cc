#include <lockstep/core/tensor/narrow_copy.h>
#include <lockstep/core/tensor/op_observer.h>

namespace lockstep::detail {

/// It serves only in the run of a checkpoint, and in the capture, in which it was made. A recomputation has
/// to do the same work as its forward, and the input of a graph may be rewritten between replays.
struct NarrowCopy {
  Tensor values;
  uint64_t version;  ///< of the original
  uint64_t observed_run;
  const CapturedStep* capture;
};

namespace {

uint64_t observed_run() { return current_observer != nullptr ? current_observer->number : 0; }

}  // namespace

void attach_narrow_copy(const Tensor& x, const Tensor& copy) {
  x.impl().storage->narrow_copy =
      std::make_shared<NarrowCopy>(NarrowCopy{copy, version(x), observed_run(), step_in_capture});
  if (current_observer != nullptr) current_observer->with_narrow_copies.push_back(x.impl().storage);
}

Tensor narrow_copy_of(const Tensor& x, DType dtype) {
  const Storage& storage = *x.impl().storage;
  const NarrowCopy* copy = storage.narrow_copy.get();
  if (copy == nullptr || copy->values.dtype() != dtype || copy->version != version(x) || !x.is_contiguous() ||
      copy->observed_run != observed_run() || copy->capture != step_in_capture)
    return {};
  return make_view(copy->values, x.shape(), x.strides(), data<float>(x) - storage.buffer.data<float>());
}

}  // namespace lockstep::detail
