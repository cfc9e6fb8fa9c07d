#include <algorithm>
#include <cmath>
#include <span>

#include <lockstep/core/random.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep {

using namespace detail;

namespace {

constexpr const char* kMultinomial = "multinomial";
using Numbers = std::span<const double>;

void check_row(Numbers weights, int64_t row, int64_t needed) {
  for (const double weight : weights) {
    if (!(weight >= 0) || std::isinf(weight))
      fail(kMultinomial, ": row ", row, " has the weight ", weight, "; for logits, take their softmax first");
  }
  const int64_t positive = std::ranges::count_if(weights, [](double weight) { return weight > 0; });
  if (positive < needed)
    fail(kMultinomial, ": row ", row, " has ", positive, " weights above 0, and needs ", needed);
}

/// Takes one uniform number for each pick.
void pick_with_replacement(Numbers weights, Numbers uniform, std::span<int64_t> picks) {
  const double largest = std::ranges::max(weights);  // so that the sum cannot overflow
  std::vector<double> ends;
  double total = 0;
  for (const double weight : weights) ends.push_back(total += weight / largest);
  for (size_t i = 0; i < picks.size(); ++i)
    picks[i] = std::ranges::lower_bound(ends, (1 - uniform[i]) * total) - ends.begin();
}

/// Takes one for each weight. Of exponential clocks with these rates, each rings first with its share.
void pick_without_replacement(Numbers weights, Numbers uniform, std::span<int64_t> picks) {
  std::vector<std::pair<double, int64_t>> clocks;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] > 0) clocks.emplace_back(std::log(-std::log1p(-uniform[i])) - std::log(weights[i]), i);
  }
  std::ranges::partial_sort(clocks, clocks.begin() + std::ssize(picks));
  for (size_t i = 0; i < picks.size(); ++i) picks[i] = clocks[i].second;
}

}  // namespace

Tensor multinomial(const Tensor& weights, int64_t num_samples, bool replacement) {
  kernels::refuse_in_capture(kMultinomial);
  check_floating(kMultinomial, weights);
  if (weights.dim() != 1 && weights.dim() != 2)
    fail(kMultinomial, ": the weights must be [C] or [N, C], got ", weights.shape());
  if (num_samples < 1) fail(kMultinomial, ": num_samples must be positive, got ", num_samples);
  const int64_t rows = weights.dim() == 1 ? 1 : weights.size(0);
  const int64_t classes = weights.size(-1);
  const std::vector<double> values = weights.to_vector<double>();
  const auto row_of = [](auto& all, int64_t row, int64_t size) {
    return std::span(all).subspan(row * size, size);
  };
  for (int64_t row = 0; row < rows; ++row)
    check_row(row_of(values, row, classes), row, replacement ? 1 : num_samples);

  const int64_t draws = replacement ? num_samples : classes;
  const std::vector<double> uniform = rand({rows, draws}, {.dtype = DType::F64}).to_vector<double>();
  const Tensor result = allocate(kMultinomial, {rows, num_samples}, DType::I64, Device::cpu());
  const std::span picks(data<int64_t>(result), result.numel());
  const auto pick = replacement ? pick_with_replacement : pick_without_replacement;
  for (int64_t row = 0; row < rows; ++row)
    pick(row_of(values, row, classes), row_of(uniform, row, draws), row_of(picks, row, num_samples));
  return (weights.dim() == 1 ? result.view(-1) : result).to(weights.device());
}

}  // namespace lockstep
