#include <algorithm>
#include <ranges>

#include <lockstep/core/tensor/checks.h>
#include <lockstep/dist/replicas/equalize.h>
#include <lockstep/dist/replicas/replica.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/math/element.h>

namespace lockstep::detail {
namespace {

constexpr double kMebibyte = 1 << 20;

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
                                           " MiB", options.bf16_compression ? " in bf16" : ""),
                                    own);
  if (lists.size() == 1) return;
  const std::string& first = lists[0].payload;
  const auto& [rank, count, other] = lists[1];
  const auto at = static_cast<size_t>(std::ranges::mismatch(first, other).in1 - first.begin());
  throw dist::MismatchError(concat("DataParallel: the models differ: rank 0 has ", line_at(first, at),
                                   " where rank ", rank, " has ", line_at(other, at),
                                   "; build the same model on every rank"));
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
  for (const Bucket::Slice& slice : covered) slice.leaf->gradient.release_buffer();
}

void Replica::refresh_buckets() {
  const auto is_trainable = [](const Bucket::Slice& slice) { return slice.leaf->trainable(); };
  ptrdiff_t placed = 0;
  for (const Bucket& bucket : buckets) placed += std::ssize(bucket.slices());
  if (placed == std::ranges::count_if(covered, is_trainable) &&
      std::ranges::all_of(buckets, &Bucket::is_intact))
    return;
  drop_buckets();

  struct Plan {
    Device device;
    DType dtype;
    double bytes = 0;
    std::vector<Bucket::Slice> slices = {};
  };
  std::vector<Plan> plans;
  for (const Bucket::Slice& slice : std::views::reverse(covered)) {
    if (!is_trainable(slice)) continue;
    const Device device = slice.leaf->device;
    const DType dtype = kernels::compute_dtype(slice.leaf->dtype);
    const auto bytes = static_cast<double>(slice.leaf->shape.numel() * element_size(dtype));
    const auto open = std::find_if(plans.rbegin(), plans.rend(), [&](const Plan& plan) {
      return plan.device == device && plan.dtype == dtype;
    });
    const bool fits = open != plans.rend() && open->bytes + bytes <= options.bucket_cap_mb * kMebibyte;
    Plan& plan = fits ? *open : plans.emplace_back(Plan{device, dtype});
    plan.bytes += bytes;
    plan.slices.push_back(slice);
  }
  for (Plan& plan : plans) buckets.emplace_back(std::move(plan.slices), options.bf16_compression);
}

}  // namespace lockstep::detail
