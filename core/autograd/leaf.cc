#include <algorithm>

#include <lockstep/core/autograd/leaf.h>
#include <lockstep/core/autograd/replay_hooks.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep::detail {

const Tensor& Leaf::grad_buffer() {
  if (!grad.defined()) grad = allocate("backward", shape, kernels::compute_dtype(dtype), device);
  grad.impl().storage->is_gradient = true;
  return grad;
}

const Tensor& Leaf::divisor() const {
  static const Tensor none;
  return reduction ? reduction->total_weight : tally ? tally->total : none;
}

void Leaf::localize() {
  if (!reduction) return;
  const auto modes = plain_modes();
  if (reduction->weighted && !tally) {
    has_grad = false;  // this rank's weight was 0, and so is its share
    scales.clear();
  } else {
    grad.mul_(
        map<formula::DivOrZero>("backward", {reduction->own_weight, reduction->total_weight}, grad.dtype()));
  }
  reduction.reset();
}

void Leaf::note_contribution(bool weighted) {
  ++version(grad);
  if (!has_grad && weighted) tally = cohort->tally;
  has_grad = true;
}

void Leaf::clear_grad() {
  note_leaf(*this, LeafUse::Gradient);
  // Freezing one parameter does not end the accumulation for the others.
  if (cohort && has_grad && trainable()) cohort->open = false;
  if (cohort && cohort->temporary) cohort = nullptr;
  has_grad = false;
  tally = nullptr;
  reduction.reset();
  scales.clear();
  // The next forward can use this memory. A GPU's tables and graphs, and a bucket, need the address to stay.
  constexpr size_t kSmallestLent = 1 << 20;
  if (device.is_cpu() && reducer == nullptr && grad.defined() && byte_size(grad) >= kSmallestLent) grad = {};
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

void refuse_ranks_in_capture(const char* op) {
  if (kernels::current_capture == nullptr) return;
  fail(op, ": a CudaGraph cannot be captured with several ranks; call the function directly there");
}

void add_weight(std::span<Leaf* const> leaves, const Tensor& weight) {
  for (const Leaf* leaf : leaves) {
    if (leaf->has_grad && (leaf->tally != nullptr) != weight.defined()) {
      fail("backward: ", leaf->describe("a tensor"), " holds a gradient from a backward ",
           weight.defined() ? "without" : "with",
           " a weight; give a weight to every backward between two zero_grad() calls, or to none");
    }
    if (weight.defined() && leaf->device != weight.device()) {
      fail("backward: a weight needs the loss and the leaves on one device, got ", weight.device(), " and ",
           leaf->device);
    }
  }
  if (!weight.defined()) return;

  std::vector<const WeightTotal*> counted;
  const auto is_counted = [&](const WeightTotal* tally) {
    return std::ranges::find(counted, tally) != counted.end();
  };
  std::shared_ptr<WeightGroup> without_optimizer;
  for (Leaf* leaf : leaves) {
    if (!leaf->cohort) {
      if (!without_optimizer)
        without_optimizer = std::make_shared<WeightGroup>(WeightGroup{.temporary = true});
      leaf->cohort = without_optimizer;
    }
    WeightGroup& cohort = *leaf->cohort;
    const bool in_use = cohort.tally.use_count() > 1;  // by a gradient
    if (!(cohort.open && (in_use || is_counted(cohort.tally.get())))) {
      // The old tally is reused where it can be, which keeps its address.
      if (!cohort.tally || in_use || cohort.tally->total.device() != weight.device()) {
        cohort.tally =
            std::make_shared<WeightTotal>(WeightTotal{allocate("backward", {}, DType::F64, weight.device())});
      }
      cohort.tally->total.copy_(weight);
      cohort.open = true;
      counted.push_back(cohort.tally.get());
    }
    for (const WeightTotal* tally : {cohort.tally.get(), leaf->tally.get()}) {
      if (tally == nullptr || is_counted(tally)) continue;
      tally->total.add_(weight);
      counted.push_back(tally);
    }
  }
}

void relocate(const Tensor& tensor, Device device, DType dtype) {
  if (tensor.device() == device && tensor.dtype() == dtype) return;
  kernels::refuse_in_capture("Module::to");
  const auto modes = plain_modes();
  TensorImpl moved = tensor.to(device).to(dtype).impl();
  ++tensor.impl().storage->relocations;
  moved.storage->version = version(tensor) + 1;  // so that a graph which saved the tensor notices
  moved.node = tensor.impl().node;
  if (Leaf* leaf = leaf_of(tensor)) {
    leaf->localize();
    leaf->grad = leaf->has_grad ? leaf->grad.to(device).to(kernels::compute_dtype(dtype)) : Tensor();
    if (leaf->tally) leaf->tally->total = leaf->tally->total.to(device);
    leaf->copy = {};
    leaf->device = device;
    leaf->dtype = dtype;
    if (leaf->has_grad) leaf->grad_buffer();
  }
  tensor.impl() = std::move(moved);
}

}  // namespace lockstep::detail
