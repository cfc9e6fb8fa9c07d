#include <algorithm>

#include <lockstep/core/autograd/replay_hooks.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/runtime/dispatch.h>
#include <lockstep/optim/clip.h>
#include <lockstep/optim/step/clip.h>
#include <lockstep/optim/step/slots.h>

namespace lockstep {

Tensor optim::clip_grad_norm_(const std::vector<Tensor>& params, double max_norm) {
  return detail::clip_gradients(params, max_norm, nullptr);
}

Tensor detail::clip_gradients(const std::vector<Tensor>& params, double max_norm, Reducer* reducer) {
  const char* op = "clip_grad_norm_";
  if (!(max_norm > 0)) fail(op, ": max_norm must be positive, got ", max_norm);
  if (params.empty()) fail(op, ": the list of parameters is empty");
  const auto modes = plain_modes();
  std::vector<Leaf*> leaves;
  for (const Tensor& parameter : distinct_leaves(op, params)) leaves.push_back(leaf_of(parameter));
  std::ranges::stable_partition(leaves, [](const Leaf* leaf) { return !leaf->local; });
  if (reducer == nullptr) reducer = reducer_of(op, leaves);
  if (reducer != nullptr) refuse_ranks_in_capture(op);
  for (Leaf* leaf : leaves) note_leaf(*leaf, LeafUse::Gradient);
  const bool has_local = reducer != nullptr &&
                         reducer->reduce({.action = concat(op, " at ", exactly(max_norm)), .leaves = leaves});
  Reducer* sharing = has_local ? reducer : nullptr;

  std::erase_if(leaves, [](const Leaf* leaf) { return !leaf->has_grad() || leaf->shape.numel() == 0; });
  Slots slots;
  ShardGroup* shards = nullptr;
  std::vector<Tensor> gradients;
  DType dtype = DType::F32;
  for (const Leaf* leaf : leaves) {
    leaf->check_not_spoiled(op);
    gradients.push_back(leaf->gradient.values());
    check_same_device(op, gradients.front(), gradients.back());
    dtype = promote(dtype, gradients.back().dtype());
    slots.add(*leaf, leaf->gradient.piece());
    if (leaf->gradient.is_partial()) shards = leaf->shard.group;
  }
  const Device device = (gradients.empty() ? params : gradients).front().device();
  Tensor norm;
  finish_or_abandon(shards, [&] {
    const kernels::SlotTable table = slots.upload(device, sharing);
    const kernels::Buffer factor(device, sizeof(double));
    norm = allocate(op, {}, dtype, device);
    slots.measure(op, table, device, sharing);
    slots.note_joint_norms(leaves, device);
    kernels::dispatch(op, device,
                      kernels::Clip{.table = table,
                                    .max_norm = max_norm,
                                    .norm = data(norm),
                                    .norm_dtype = dtype,
                                    .factor = factor.data<double>()});
  });
  for (const Tensor& gradient : gradients) ++version(gradient);
  return norm;
}

}  // namespace lockstep
