#pragma once

// Hyperband stops a trial that is doing worse than most, by the rule of W&B's `sweeps` package.
//
// Trials are compared at the bands, which are numbers of reports: 3, 9, 27 and so on for min_iter 3 and
// eta 3. At a band, the costs of all n trials that got there, the running one included, are sorted, and the
// one at index n / eta is the threshold. So after trials with costs 1, 2, 3 and 4, one with 2.5 is stopped,
// since the threshold is 2.

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::detail {

struct Hyperband {
  /// Rising.
  std::vector<int64_t> bands = {};
  double eta = 3;
  /// Whether a trial is judged by its cost at the band, or else by its lowest so far.
  bool strict = true;

  /// Sets the bands to `min_iter` times each of the first 100 powers of eta.
  void count_up_from(double min_iter);
  /// Sets the bands to `max_iter` over eta, eta^2, ... eta^s, as far as those are at least 1.
  void count_down_from(double max_iter, int64_t s);
  /// Differs between any two rules that decide differently.
  std::string describe() const;
};

/// What one trial reported at each band that it reached.
using BandValues = std::vector<double>;

/// Follows the reports of one trial.
class HyperbandJudge {
 public:
  /// The rule and the earlier trials must outlive it.
  HyperbandJudge(const Hyperband& rule, bool maximize, const std::vector<BandValues>& earlier)
      : rule_(rule), sign_(maximize ? -1 : 1), earlier_(earlier) {}

  /// Returns whether the trial is to stop, and from then on ignores reports. As in W&B, a value that is not
  /// finite does not count as a report.
  bool report(double value);
  const BandValues& values() const { return values_; }

 private:
  const Hyperband& rule_;
  double sign_;
  const std::vector<BandValues>& earlier_;
  BandValues values_;
  int64_t reports_ = 0;
  double lowest_cost_ = 0;
  bool stopped_ = false;
};

}  // namespace lockstep::detail
