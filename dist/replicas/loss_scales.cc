#include <algorithm>

#include <lockstep/core/joining.h>
#include <lockstep/dist/replicas/loss_scales.h>
#include <lockstep/dist/transport/group.h>

namespace lockstep::detail {

SharedScales::SharedScales(const std::shared_ptr<LossScale>& scale) : is_used_(scale != nullptr) {
  if (scale) scales_.push_back(scale);
}

SharedScales::SharedScales(std::span<Leaf* const> leaves) {
  const auto add = [&](const std::shared_ptr<LossScale>& scale) {
    if (scale && std::ranges::find(scales_, scale) == scales_.end()) scales_.push_back(scale);
  };
  for (const Leaf* leaf : leaves) {
    is_used_ = is_used_ || !leaf->gradient.scales().empty();
    std::ranges::for_each(leaf->gradient.scales(), add);
    if (!leaf->has_grad()) add(leaf->gradient.latest_scale());
  }
  if (scales_.empty()) add(latest_loss_scale.lock());
  std::ranges::sort(scales_, {}, &LossScale::number);
}

void SharedScales::describe(Report::Scales& report) const {
  report = {.count = std::ssize(scales_), .is_used = is_used_};
  for (const std::shared_ptr<LossScale>& scale : scales_) {
    report.growth_intervals = report.growth_intervals * 31 + static_cast<uint64_t>(scale->growth_interval);
    if (scale->needs_agreement) report.may_differ = 1;
    if (scale->new_backward) report.new_backward = 1;
  }
}

void SharedScales::merge(const char* op, Report::Scales& all, const Report::Scales& other, int rank) {
  const bool are_comparable =
      all.count >= 0 && all.count == other.count && all.is_used != 0 && other.is_used != 0;
  if (are_comparable && all.growth_intervals != other.growth_intervals) {
    throw dist::MismatchError(
        concat(op, ": the GradScaler on rank ", rank,
               " has another growth_interval than on a lower rank; make it alike on all"));
  }
  if (all.count != other.count) all.count = -1;
  if (all.is_used == 0) all.growth_intervals = other.growth_intervals;
  all.is_used |= other.is_used;
  all.may_differ = std::max(all.may_differ, other.may_differ);
  all.new_backward = std::max(all.new_backward, other.new_backward);
}

void SharedScales::equalize(Group& group, const Report::Scales& all, Device device) const {
  if (all.is_used == 0 || (all.may_differ == 0 && all.count >= 0)) return;
  // Without as many on each rank, it is unknown which belong together. A later call will do it.
  for (const std::shared_ptr<LossScale>& scale : scales_) scale->needs_agreement = all.count < 0;
  if (all.count < 0) return;

  std::vector<Tensor> rows;
  for (const std::shared_ptr<LossScale>& scale : scales_) {
    scale->move_to(device);
    rows.push_back(cat({scale->own.scale.view(1).to(DType::F64), scale->own.counters}));
  }
  const Tensor lowest = stack(rows);
  group.start_all_reduce(lowest, dist::ReduceOp::Min);
  group.join();
  for (int64_t i = 0; i < all.count; ++i) {
    scales_[i]->own.scale.copy_(lowest[i][0]);
    scales_[i]->own.counters.copy_(lowest[i].slice(0, 1));
    scales_[i]->agreed.reset();
  }
}

void SharedScales::adopt(std::span<Leaf* const> leaves, const Report::Scales& all) const {
  if (all.is_used == 0 || scales_.empty()) return;
  for (Leaf* leaf : leaves) {
    if (!leaf->has_grad() || !leaf->gradient.scales().empty()) continue;
    const std::shared_ptr<LossScale> before = leaf->gradient.latest_scale();
    if (std::ranges::find(scales_, before) != scales_.end()) {
      leaf->gradient.note_scale(before);
    } else if (!is_used_) {
      leaf->gradient.note_scale(scales_.back());
    }
  }
  for (const std::shared_ptr<LossScale>& scale : scales_) scale->new_backward = all.new_backward != 0;
}

}  // namespace lockstep::detail
