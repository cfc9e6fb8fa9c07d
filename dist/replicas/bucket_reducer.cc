#include <algorithm>

#include <lockstep/core/tensor/checks.h>
#include <lockstep/dist/replicas/bucket_reducer.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/optim/step/piece_gather.h>

namespace lockstep::detail {
namespace {

constexpr uint64_t kUnknownVersion = UINT64_MAX;
/// Steps between checksums of all trainable parameters, which find what no report shows.
constexpr int64_t kAuditPeriod = 100;

void mix(uint64_t& digest, uint64_t value) { digest = (digest ^ value) * 0x100000001b3 + 1; }

}  // namespace

const Replica* BucketReducer::attach(const nn::Module& model, const dist::DataParallelOptions& options) {
  for (const Tensor& parameter : model.parameters()) {
    const Reducer* current = leaf_of(parameter)->reducer;
    if (current != nullptr && current != this)
      fail("DataParallel: ", parameter.name(),
           " is under another process group; end that DataParallel first");
  }
  const auto modes = plain_modes();
  replicas_.emplace_back(group_.impl(), model, options);
  number_members();
  return &replicas_.back();
}

void BucketReducer::detach(const Replica* replica) {
  for (Replica& each : replicas_) each.drop_buckets();
  replicas_.remove_if([&](const Replica& each) { return &each == replica; });
  number_members();
}

/// Numbers all parameters and buffers, alike on every rank. One that several models hold belongs to the
/// first.
void BucketReducer::number_members() {
  const std::vector<Member> before = std::exchange(members_, {});
  const auto number_before = std::exchange(number_of_tensor_, {});
  number_of_leaf_.clear();
  for (const Member& member : before) {
    if (member.leaf == nullptr) continue;
    member.leaf->reducer = nullptr;
    member.leaf->shard.group = nullptr;
  }
  const auto add = [&](const Tensor& tensor, Leaf* leaf) {
    if (!number_of_tensor_.emplace(&tensor.impl(), members_.size()).second) return false;
    const auto known = number_before.find(&tensor.impl());
    members_.push_back(
        {tensor, leaf,
         known != number_before.end() ? before[known->second].expected_version : version(tensor)});
    return true;
  };
  int number = 0;
  for (Replica& replica : replicas_) {
    replica.number = number++;
    replica.covered.clear();
    for (const Tensor& parameter : replica.parameters) {
      Leaf* leaf = leaf_of(parameter);
      if (!add(parameter, leaf)) continue;
      leaf->reducer = this;
      if (replica.options.shard_optimizer) leaf->shard.group = &group_.impl();
      number_of_leaf_.emplace(leaf, members_.size() - 1);
      replica.covered.push_back({.leaf = leaf, .member = members_.size() - 1});
    }
    for (const Tensor& buffer : replica.buffers) add(buffer, nullptr);
  }
  // Nothing can bring the other ranks' pieces of these any more.
  for (const Member& member : before) {
    if (member.leaf != nullptr && member.leaf->reducer == nullptr && member.leaf->gradient.is_partial())
      member.leaf->gradient.spoil(/*lost_pieces=*/true);
  }
}

BucketReducer::Member* BucketReducer::member_of(const Leaf* leaf) {
  const auto found = number_of_leaf_.find(leaf);
  return found != number_of_leaf_.end() ? &members_[found->second] : nullptr;
}

Report BucketReducer::own_report(const BackwardWeight* coming) {
  Report report;
  report.facts.bytes = group_.bytes_communicated();
  report.flags.reserve(members_.size());
  for (const Member& member : members_) {
    const bool frozen = member.leaf != nullptr && !member.leaf->trainable();
    const bool written = version(member.tensor) != member.expected_version;
    const bool uncut = member.leaf != nullptr && !frozen && member.leaf->shard.is_uncut();
    report.flags.push_back((frozen ? Report::kFrozen : 0) | (written ? Report::kWritten : 0) |
                           (uncut ? Report::kUncut : 0));
    const TensorImpl& tensor = member.tensor.impl();
    mix(report.facts.layout, tensor.shape.numel());
    mix(report.facts.layout, static_cast<uint64_t>(tensor.dtype) * 2 + (tensor.device.is_cuda() ? 1 : 0));
  }
  for (const Replica& replica : replicas_) {
    mix(report.facts.layout, static_cast<uint64_t>(replica.options.bf16_compression));
    for (const Bucket& bucket : replica.buckets) {
      mix(report.facts.layout, bucket.slices().size() * 2 + (bucket.is_scattered() ? 1 : 0));
      for (const Bucket::Slice& slice : bucket.slices()) {
        const Gradient& gradient = slice.leaf->gradient;
        if (gradient.is_empty()) continue;
        if (gradient.is_partial())
          report.flags[slice.member] |=
              Report::kPartial | (gradient.state() == Gradient::State::Reduced ? 0 : Report::kAddedTo);
        const bool weighted = gradient.is_weighted();
        const bool stays_reduced =
            slice.is_reduced() && !(weighted && coming != nullptr && coming->changes(gradient));
        report.flags[slice.member] |=
            (weighted ? Report::kWeighted : Report::kPlain) | (stays_reduced ? 0 : Report::kUnsent);
      }
    }
  }
  return report;
}

void BucketReducer::mark(Report& report, const Leaf* leaf, Report::Flags flags) const {
  const auto found = number_of_leaf_.find(leaf);
  if (found != number_of_leaf_.end()) report.flags[found->second] |= flags;
}

Report BucketReducer::compare(const char* op, const std::string& action, Report own) {
  return merge_reports(group_.impl(), op, action, std::move(own),
                       [&](size_t member) { return members_[member].tensor.name(); });
}

void BucketReducer::enqueue(const Report& all) {
  constexpr Report::Flags kDue = Report::kWanted | Report::kUnsent;
  queue_.clear();
  started_ = 0;
  for (Replica& replica : replicas_) {
    for (Bucket& bucket : replica.buckets) {
      bool due = false;
      for (Bucket::Slice& slice : bucket.slices()) {
        const Report::Flags flags = all.flags[slice.member];
        Gradient& gradient = slice.leaf->gradient;
        if ((flags & Report::kLostPieces) != 0 && gradient.is_partial()) gradient.spoil(/*lost_pieces=*/true);
        due = due || (flags & kDue) == kDue;
        slice.content = (flags & Report::kWeighted) != 0 ? Bucket::Content::Weighted
                        : (flags & Report::kPlain) != 0  ? Bucket::Content::Plain
                                                         : Bucket::Content::Nothing;
      }
      if (!due) continue;
      queue_.push_back({&bucket});
      if (bucket.is_scattered()) complete_partial_sums(bucket, all);
    }
  }
}

/// Before a scattered bucket is reduced a second time. Its gradients could be summed again as pieces, and
/// must be if a backward without `sync` has added to them, but that rounds otherwise than an unsharded run
/// does.
void BucketReducer::complete_partial_sums(const Bucket& bucket, const Report& all) {
  std::vector<Leaf*> leaves;
  std::vector<PieceGather::Part> parts;
  for (const Bucket::Slice& slice : bucket.slices()) {
    constexpr Report::Flags kAsked = Report::kPartial | Report::kAddedTo | Report::kLostPieces;
    if ((all.flags[slice.member] & kAsked) != Report::kPartial) continue;
    leaves.push_back(slice.leaf);
    parts.push_back(PieceGather::Part::of(slice.grad, slice.leaf->shard.sharding));
  }
  if (leaves.empty()) return;
  finish_or_abandon(&group_.impl(),
                    [&] { PieceGather::gather(group_.impl(), leaves.front()->device, parts); });
  for (Leaf* leaf : leaves) leaf->gradient.note_gathered();
}

/// Buckets start in the queue's order, even if a later one is complete first: that can differ between the
/// ranks.
void BucketReducer::start_ready() {
  for (; started_ < queue_.size() && queue_[started_].awaited == 0; ++started_)
    queue_[started_].bucket->start(group_.impl());
}

void BucketReducer::finish_queue() {
  if (queue_.empty()) return;
  for (Queued& queued : queue_) queued.awaited = 0;
  start_ready();
  group_.impl().join();
  for (const Queued& queued : queue_) queued.bucket->finish();
}

void BucketReducer::begin_backward(const BackwardPlan& plan, const std::shared_ptr<LossScale>& scale) {
  if (syncing_) fail("backward: it was called inside a backward with {.sync = true}; use grad() there");
  for (Replica& replica : replicas_) replica.refresh_buckets();
  if (plan.sync) begin_sync(plan, scale);
}

/// Agrees on the buckets that this backward reduces, and counts the gradients that each has to wait for.
void BucketReducer::begin_sync(const BackwardPlan& plan, const std::shared_ptr<LossScale>& scale) {
  Report own = own_report(&plan.weights);
  std::vector<bool> is_target(members_.size());
  for (const Leaf* leaf : plan.targets) {
    const Member* member = member_of(leaf);
    if (member == nullptr) continue;
    const size_t number = member - members_.data();
    is_target[number] = true;
    // Its gradient is reported as it is going to be.
    own.flags[number] &= ~(Report::kPlain | Report::kWeighted);
    mark(own, leaf, Report::kUnsent | (plan.weights.weight().defined() ? Report::kWeighted : Report::kPlain));
  }
  for (const Tensor& input : plan.inputs) mark(own, leaf_of(input), Report::kWanted);
  if (plan.inputs.empty()) {
    for (Report::Flags& flags : own.flags) flags |= Report::kWanted;
  }
  SharedScales scales(scale);
  scales.describe(own.facts.scales);
  const Report all = compare("backward", "backward with {.sync = true}", std::move(own));
  enqueue(all);
  sync_scales_ = std::move(scales);
  sync_scales_report_ = all.facts.scales;

  for (Member& member : members_) member.awaited_by = nullptr;
  for (Queued& queued : queue_) {
    for (const Bucket::Slice& slice : queued.bucket->slices()) {
      if (!is_target[slice.member]) continue;
      members_[slice.member].awaited_by = &queued.awaited;
      ++queued.awaited;
    }
  }
  syncing_ = true;
}

void BucketReducer::gradient_ready(const Leaf& leaf) {
  if (Member* member = member_of(&leaf); member != nullptr && member->awaited_by != nullptr)
    --*member->awaited_by;
  start_ready();
}

void BucketReducer::end_backward() {
  if (!syncing_) return;
  finish_queue();
  if (sync_scales_report_.is_used != 0) {
    for (const bool on_gpu : {false, true}) share_norms(on_gpu);
  }
  queue_.clear();
  // Only now, since the walk must end with the scale that it began with.
  const SharedScales scales = std::exchange(sync_scales_, SharedScales());
  if (!members_.empty())
    scales.equalize(group_.impl(), sync_scales_report_, members_.front().tensor.device());
  syncing_ = false;
}

/// Under a loss scale, a rank has to learn of an overflow in the other ranks' pieces even if no step follows.
void BucketReducer::share_norms(bool on_gpu) {
  std::vector<Leaf*> leaves;
  Slots& slots = norm_slots_[on_gpu ? 1 : 0];
  slots.clear();
  for (const Queued& queued : queue_) {
    for (const Bucket::Slice& slice : queued.bucket->slices()) {
      Leaf& leaf = *slice.leaf;
      if (!leaf.gradient.is_partial() || leaf.shape.numel() == 0 || leaf.device.is_cuda() != on_gpu) continue;
      leaves.push_back(&leaf);
      slots.add(leaf, leaf.gradient.piece());
    }
  }
  if (leaves.empty()) return;
  const Device device = leaves.front()->device;
  slots.measure("backward", slots.upload(device, nullptr), device, nullptr);
  slots.note_joint_norms(leaves, device);
}

void BucketReducer::abandon_backward(const std::string& why) noexcept {
  if (syncing_) group_.impl().abandon(why);
  syncing_ = false;
}

/// Buffers follow rank 0. A parameter that the user has written must have got the same values everywhere.
void BucketReducer::check_written(const Report& all) {
  std::vector<Tensor> parameters;
  std::vector<Tensor> buffers;
  for (size_t i = 0; i < members_.size(); ++i) {
    if ((all.flags[i] & Report::kWritten) != 0)
      (members_[i].leaf != nullptr ? parameters : buffers).push_back(members_[i].tensor);
  }
  broadcast_from_first(group_.impl(), buffers);
  if (!parameters.empty()) drift_.start(group_.impl(), parameters);
  const std::optional<std::string> differing = drift_.poll();
  for (Member& member : members_)
    member.expected_version = differing && member.leaf != nullptr ? kUnknownVersion : version(member.tensor);
  if (differing) {
    throw dist::MismatchError(concat(
        "step: ", *differing,
        " differs between the ranks, because they wrote it differently or their optimizers' states differ; "
        "load or initialise it before DataParallel is made, or do the same on all ranks"));
  }
}

bool BucketReducer::reduce(const Use& use) {
  const char* op = use.is_step ? "step" : "clip_grad_norm_";
  if (syncing_) fail(op, ": it was called inside a backward with {.sync = true}; call it afterwards");
  for (Replica& replica : replicas_) replica.refresh_buckets();
  Report own = own_report();
  if (use.is_step && ++steps_ % kAuditPeriod == 0) {
    for (const Member& member : members_) {
      if (member.leaf != nullptr && member.leaf->trainable()) mark(own, member.leaf, Report::kWritten);
    }
  }
  for (const Leaf* leaf : use.leaves) {
    mark(own, leaf, Report::kWanted);
    if (!leaf->has_grad()) continue;
    if (leaf->gradient.is_spoiled()) mark(own, leaf, Report::kSpoiled);
    if (leaf->gradient.has_lost_pieces()) mark(own, leaf, Report::kLostPieces);
    if (leaf->local) own.facts.has_local_gradient = 1;
    if (!leaf->local && leaf->reducer != this && own.uncovered.empty())
      own.uncovered = leaf->describe(concat("a parameter of shape ", leaf->shape));
  }
  const SharedScales scales = use.is_step ? SharedScales(use.leaves) : SharedScales();
  scales.describe(own.facts.scales);
  const Report all = compare(op, use.action, std::move(own));
  enqueue(all);
  finish_or_abandon(&group_.impl(), [&] { finish_queue(); });
  queue_.clear();
  if (use.is_step) {
    check_written(all);
    scales.equalize(group_.impl(), all.facts.scales, use.leaves.front()->device);
    scales.adopt(use.leaves, all.facts.scales);
    for (const Leaf* leaf : use.leaves) {
      if (Member* member = member_of(leaf); member != nullptr && leaf->has_grad() && leaf->shape.numel() > 0)
        ++member->expected_version;  // by this step
    }
  }
  return all.facts.has_local_gradient != 0;
}

void BucketReducer::share(const Tensor& values) {
  group_.impl().start_all_reduce(values);
  group_.impl().join();
}

Answers BucketReducer::agree(const std::string& action, const std::string& payload, const Merge& merge) {
  return group_.impl().agree(action, payload, merge);
}

}  // namespace lockstep::detail
