#include <algorithm>
#include <cmath>

#include <lockstep/training/sweep/hyperband.h>
#include <lockstep/training/sweep/parameter.h>

namespace lockstep::detail {
namespace {

/// An eta below 2 can give one band twice.
void add_band(std::vector<int64_t>& bands, double band) {
  const auto whole = static_cast<int64_t>(band);
  if (bands.empty() || bands.back() != whole) bands.push_back(whole);
}

}  // namespace

void Hyperband::count_up_from(double min_iter) {
  double band = min_iter;
  for (int i = 0; i < 100 && band <= 0x1p52; ++i) {
    add_band(bands, band);
    band *= eta;
  }
}

void Hyperband::count_down_from(double max_iter, int64_t s) {
  double band = max_iter / eta;
  for (int64_t i = 0; i < s && band >= 1; ++i) {
    add_band(bands, band);
    band /= eta;
  }
  std::ranges::reverse(bands);
}

std::string Hyperband::describe() const {
  std::string text = std::string(strict ? "strict " : "") + "hyperband with eta " + to_text(eta) + " at";
  for (const int64_t band : bands) text.append(" ").append(std::to_string(band));
  return text;
}

bool HyperbandJudge::report(double value) {
  if (stopped_ || !std::isfinite(value)) return stopped_;
  const double cost = sign_ * value;
  lowest_cost_ = ++reports_ == 1 ? cost : std::min(lowest_cost_, cost);
  // Trials run one at a time, so a threshold cannot move while a trial is between two bands.
  const size_t band = values_.size();
  if (band == rule_.bands.size() || reports_ != rule_.bands[band]) return false;
  values_.push_back(value);

  std::vector<double> costs = {cost};
  for (const BandValues& other : earlier_) {
    if (band < other.size()) costs.push_back(sign_ * other[band]);
  }
  std::ranges::sort(costs);
  // Rounded as W&B rounds it, which is not always as n / eta would be.
  const auto index = static_cast<size_t>(1.0 / rule_.eta * static_cast<double>(costs.size()));
  stopped_ = (rule_.strict ? cost : lowest_cost_) > costs[std::min(index, costs.size() - 1)];
  return stopped_;
}

}  // namespace lockstep::detail
