#include <algorithm>

#include <lockstep/core/autograd/leaf.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

template <class T>
bool lists(const std::vector<T*>& list, const T* entry) {
  return std::ranges::find(list, entry) != list.end();
}

template <class T>
void list_once(std::vector<T*>& list, T* entry) {
  if (entry != nullptr && !lists(list, entry)) list.push_back(entry);
}

}  // namespace

BackwardWeight::BackwardWeight(std::span<Leaf* const> targets, Tensor weight, const ExtraGroup& extra)
    : targets_(targets), weight_(std::move(weight)) {
  const bool weighted = weight_.defined();
  for (const Leaf* leaf : targets) {
    if (leaf->gradient.own_state() == (weighted ? Gradient::State::Sum : Gradient::State::WeightedSum)) {
      fail("backward: ", leaf->describe("a tensor"), " holds a gradient from a backward ",
           weighted ? "without" : "with",
           " a weight; give a weight to every backward between two zero_grad() calls, or to none");
    }
    if (!weighted) continue;
    if (leaf->device != weight_.device()) {
      fail("backward: a weight needs the loss and the leaves on one device, got ", weight_.device(), " and ",
           leaf->device);
    }
    list_once(groups_, leaf->gradient.group().get());
    // It is not the group's total if only some of the group's gradients were cleared.
    list_once(added_to_, leaf->gradient.own_total().get());
  }
  if (!lists(groups_, extra.group)) missed_ = extra;
  list_once(groups_, extra.group);
  for (const TotalGroup* group : groups_) list_once(added_to_, group->current().get());
}

bool BackwardWeight::changes(const Gradient& gradient) const {
  const WeightTotal* total = gradient.own_total().get();
  return total != nullptr ? lists(added_to_, total) : lists(groups_, gradient.group().get());
}

void BackwardWeight::apply() {
  if (!weight_.defined()) return;
  std::shared_ptr<TotalGroup> without_optimizer;
  for (Leaf* leaf : targets_) {
    if (leaf->gradient.group()) continue;
    if (!without_optimizer) without_optimizer = std::make_shared<TotalGroup>(TotalGroup{.temporary = true});
    leaf->gradient.join(without_optimizer);
  }
  list_once(groups_, without_optimizer.get());

  for (TotalGroup* group : groups_) {
    if (!group->current()) {
      const Device device = group == missed_.group ? missed_.device : weight_.device();
      // An unused total is written again, which keeps its address for the GPU's tables.
      if (!group->total || group->total->users > 0 || group->total->sum.device() != device)
        group->total =
            std::make_shared<WeightTotal>(WeightTotal{allocate("backward", {}, DType::F64, device)});
      group->total->sum.copy_(weight_);
      group->open = true;
    }
    in_use_.emplace_back(group->total);
  }
  for (const WeightTotal* total : added_to_) total->sum.add_(weight_.to(total->sum.device()));
}

}  // namespace lockstep::detail
