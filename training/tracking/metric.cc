#include <array>
#include <cmath>
#include <limits>

#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/modes.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/runtime/capture.h>
#include <lockstep/training/metric.h>

namespace lockstep::training {

using detail::fail;

namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

Tensor f64(double value) { return tensor(value, {.dtype = DType::F64}); }
bool is_count(double count) { return count >= 0 && std::isfinite(count); }

/// A number if it can be had without waiting, and else a 0-d f64 tensor on a GPU.
TensorOrScalar single(const char* what, const TensorOrScalar& value) {
  if (!value.defined()) fail("Metric::add: the ", what, " is undefined");
  if (value.is_scalar()) return value.real();
  const Tensor& x = value.tensor();
  if (x.numel() != 1) {
    fail("Metric::add: the ", what, " has shape ", x.shape(),
         "; it must have one element, or leave out the count to add each element as an item");
  }
  if (x.device().is_cpu()) return x.item();
  return x.reshape({}).to(DType::F64);
}

/// The sum and the count of all `rows`, added in the order of the ranks.
std::array<double, 2> total(const Tensor& rows) {
  const std::vector<double> values = rows.to_vector<double>();
  std::array<double, 2> result{};
  for (size_t i = 0; i < values.size(); ++i) result[i % 2] += values[i];
  return result;
}

}  // namespace

Metric::Metric(dist::ProcessGroup group) : group_(std::move(group)) { reset(); }

void Metric::reset() { sum_ = count_ = f64(0); }

void Metric::add(const TensorOrScalar& values) {
  if (!values.defined()) fail("Metric::add: the value is undefined");
  if (values.is_scalar()) return add(values, 1);
  const auto modes = detail::plain_modes();
  const Tensor& x = values.tensor();
  if (x.numel() > 0) accumulate(single("value", x.to(DType::F64).sum()), x.numel());
}

void Metric::add(const TensorOrScalar& mean, const TensorOrScalar& count) {
  const auto modes = detail::plain_modes();
  const TensorOrScalar value = single("mean", mean);
  const TensorOrScalar items = single("count", count);
  if (items.is_scalar()) {
    const double n = items.real();
    if (!is_count(n)) fail("Metric::add: the count must be finite and at least 0, got ", n);
    if (n == 0) return;
    return accumulate(value.is_scalar() ? TensorOrScalar(value.real() * n) : value.tensor() * n, n);
  }
  // A bad count on a GPU is left for the next read to find.
  const Tensor& n = items.tensor();
  accumulate(where(n == 0, 0, n * value), where(n >= 0, n, kNan));
}

// One running sum, which follows the values to their device, rounds as it would have without a resume.
void Metric::accumulate(const TensorOrScalar& sum, const TensorOrScalar& count) {
  kernels::refuse_in_capture("Metric::add");
  const auto plus = [](const Tensor& so_far, const TensorOrScalar& more) {
    return (more.is_scalar() ? so_far : so_far.to(more.tensor().device())) + more;
  };
  Tensor new_sum = plus(sum_, sum);
  count_ = plus(count_, count);
  sum_ = std::move(new_sum);
}

/// The ranks' sums and counts: [ranks, 2], or if `summed` [1, 2]. They travel with the ranks' agreement, so
/// that a job on GPUs does not have to connect Gloo for them.
Tensor Metric::gather(bool summed) const {
  using Row = std::array<double, 2>;
  const detail::Merge add = [](const std::string& lower, const std::string& higher) {
    const auto a = detail::from_payload<Row>(lower);
    const auto b = detail::from_payload<Row>(higher);
    const bool are_valid = is_count(a[1]) && is_count(b[1]);
    return are_valid ? std::optional(detail::to_payload(Row{a[0] + b[0], a[1] + b[1]})) : std::nullopt;
  };
  const auto modes = detail::plain_modes();
  const std::string own = detail::to_payload(Row{sum_.item(), count_.item()});
  std::vector<double> rows;
  for (const auto& [rank, ranks, payload] : group_.impl().agree(
           summed ? "Metric::compute" : "Metric::state_dict", own, summed ? add : detail::Merge())) {
    const auto row = detail::from_payload<Row>(payload);
    if (!is_count(row[1]))
      fail("Metric: rank ", rank, " added a count that was negative or not finite; reset() the metric");
    for (int i = 0; i < (summed ? 1 : ranks); ++i) rows.insert(rows.end(), row.begin(), row.end());
  }
  return tensor(rows, {.dtype = DType::F64}).view({-1, 2});
}

double Metric::compute() const {
  const auto [sum, count] = total(gather(true));
  return count == 0 ? kNan : sum / count;
}

double Metric::count() const { return total(gather(true))[1]; }

StateDict Metric::state_dict() const { return {{"totals", gather(false)}}; }

void Metric::load_state_dict(const StateDict& state) {
  const char* op = "Metric::load_state_dict";
  detail::check_names(op, state, {{"totals", {}}});
  const Tensor& rows = state.at("totals");
  if (rows.dim() != 2 || rows.size(1) != 2)
    fail(op, ": totals has shape ", rows.shape(), ", but [ranks, 2] is needed");
  for (const double count : rows.select(1, 1).to_vector<double>()) {
    if (!is_count(count)) fail(op, ": a count must be finite and at least 0, got ", count);
  }
  const int rank = group_.rank();
  // From another world size, rank 0 inherits everything.
  const auto [sum, count] = rows.size(0) == group_.world_size() ? total(rows[rank])
                            : rank == 0                         ? total(rows)
                                                                : std::array<double, 2>{};
  sum_ = f64(sum);
  count_ = f64(count);
}

}  // namespace lockstep::training
