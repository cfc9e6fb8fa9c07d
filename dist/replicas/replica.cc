#include <algorithm>
#include <ranges>

#include <lockstep/core/tensor/checks.h>
#include <lockstep/dist/replicas/bucket_layout.h>
#include <lockstep/dist/replicas/equalize.h>
#include <lockstep/dist/replicas/replica.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/math/element.h>

namespace lockstep::detail {
namespace {

constexpr double kMebibyte = 1 << 20;
/// Beyond this many ranks, a scattered bucket grows with their number, or it would be mostly padding.
constexpr double kRanksPerCap = 8;

std::string describe(const std::string& name, const Tensor& tensor) {
  return concat(name, " ", tensor.shape(), " of ", tensor.dtype(),
                tensor.device().is_cuda() ? " on a GPU" : " on the CPU");
}

/// The line of `text` that holds `position`.
std::string line_at(const std::string& text, size_t position) {
  if (position >= text.size()) return "no more tensors";
  const size_t begin = position == 0 ? 0 : text.rfind('\n', position - 1) + 1;
  return text.substr(begin, text.find('\n', position) - begin);
}

void check_same_model(Group& group, const nn::Module& model, const dist::DataParallelOptions& options) {
  std::string own;
  for (const Tensor& parameter : model.parameters())
    own += describe(parameter.name(), parameter) + (leaf_of(parameter)->local ? ", marked local\n" : "\n");
  for (const Tensor& buffer : model.buffers()) own += describe("a buffer", buffer) + "\n";
  const Answers lists = group.agree(concat("DataParallel with buckets of ", exactly(options.bucket_cap_mb),
                                           " MiB", options.bf16_compression ? " in bf16" : "",
                                           options.shard_optimizer ? " and shard_optimizer" : ""),
                                    own);
  if (lists.size() == 1) return;
  const std::string& first = lists[0].payload;
  const auto& [rank, count, other] = lists[1];
  const auto at = static_cast<size_t>(std::ranges::mismatch(first, other).in1 - first.begin());
  throw dist::MismatchError(concat("DataParallel: the models differ: rank 0 has ", line_at(first, at),
                                   " where rank ", rank, " has ", line_at(other, at),
                                   "; build the same model on every rank"));
}

/// Gives an owner to each parameter that is sharded, but may not be cut. The largest goes to `first_owner`,
/// so that those of several models go to different ranks.
void share_out_whole_tensors(const std::vector<Bucket::Slice>& slices, int first_owner) {
  std::vector<Leaf*> leaves;
  std::vector<int64_t> sizes;
  for (const Bucket::Slice& slice : slices) {
    Leaf& leaf = *slice.leaf;
    if (!leaf.shard.is_uncut() || !leaf.trainable()) continue;
    leaves.push_back(&leaf);
    sizes.push_back(leaf.shape.numel());
  }
  if (leaves.empty()) return;
  const int ranks = leaves.front()->shard.group->world_size();
  const std::vector<int> owners = choose_owners(sizes, ranks);
  for (size_t i = 0; i < leaves.size(); ++i)
    leaves[i]->shard.sharding = Sharding::whole_on((first_owner + owners[i]) % ranks);
}

}  // namespace

Replica::Replica(Group& group, const nn::Module& model, const dist::DataParallelOptions& settings)
    : options(settings), parameters(model.parameters()), buffers(model.buffers()) {
  check_same_model(group, model, options);
  std::erase_if(parameters, [](const Tensor& parameter) { return leaf_of(parameter)->local; });
  broadcast_from_first(group, parameters);
  broadcast_from_first(group, buffers);
}

void Replica::drop_buckets() {
  buckets.clear();
  for (const Bucket::Slice& slice : covered) {
    slice.leaf->gradient.release_buffer();
    slice.leaf->shard.sharding = {};
  }
}

void Replica::refresh_buckets() {
  const auto is_trainable = [](const Bucket::Slice& slice) { return slice.leaf->trainable(); };
  ptrdiff_t placed = 0;
  for (const Bucket& bucket : buckets) placed += std::ssize(bucket.slices());
  if (placed == std::ranges::count_if(covered, is_trainable) &&
      std::ranges::all_of(buckets, &Bucket::is_intact))
    return;
  drop_buckets();
  share_out_whole_tensors(covered, number);

  struct Plan {
    Device device;
    DType dtype;
    bool scattered;
    double bytes = 0;
    std::vector<Bucket::Slice> slices = {};
  };
  std::vector<Plan> plans;
  for (const Bucket::Slice& slice : std::views::reverse(covered)) {
    if (!is_trainable(slice)) continue;
    const Device device = slice.leaf->device;
    const DType dtype = kernels::compute_dtype(slice.leaf->dtype);
    const auto bytes = static_cast<double>(slice.leaf->shape.numel() * element_size(dtype));
    const bool scattered = Bucket::is_scattered(*slice.leaf);
    const double growth = scattered ? std::max(1.0, slice.leaf->shard.group->world_size() / kRanksPerCap) : 1;
    const auto open = std::find_if(plans.rbegin(), plans.rend(), [&](const Plan& plan) {
      return plan.device == device && plan.dtype == dtype && plan.scattered == scattered;
    });
    const bool fits =
        open != plans.rend() && open->bytes + bytes <= growth * options.bucket_cap_mb * kMebibyte;
    Plan& plan = fits ? *open : plans.emplace_back(Plan{device, dtype, scattered});
    plan.bytes += bytes;
    plan.slices.push_back(slice);
  }
  for (Plan& plan : plans) buckets.emplace_back(std::move(plan.slices), options.bf16_compression);
}

}  // namespace lockstep::detail
