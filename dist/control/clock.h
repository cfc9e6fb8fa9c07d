#pragma once

// The time by which the ranks' timeouts run out. All inline, because lockstep-run uses it and does not link
// the library.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace lockstep::detail {

/// A steady clock that stands still while the process does, so that a job which is suspended for an hour goes
/// on afterwards instead of timing out. It cannot see a suspension, only a long gap between two readings, and
/// counts such a gap as `kLongestGap`. So whoever waits for a deadline has to read it at least every `kTick`.
struct Clock {
  // NOLINTBEGIN(readability-identifier-naming): the standard library's names
  using duration = std::chrono::steady_clock::duration;
  using rep = duration::rep;
  using period = duration::period;
  using time_point = std::chrono::time_point<Clock>;
  static constexpr bool is_steady = true;
  // NOLINTEND(readability-identifier-naming)

  static constexpr std::chrono::milliseconds kTick{50};
  static constexpr std::chrono::milliseconds kLongestGap{250};

  static time_point now() {
    static std::atomic<rep> last_reading = 0;
    static std::atomic<rep> elapsed = 0;
    const rep reading = std::chrono::steady_clock::now().time_since_epoch().count();
    rep last = last_reading;
    while (last < reading && !last_reading.compare_exchange_weak(last, reading)) {
    }
    return time_point(duration(elapsed += std::clamp<rep>(reading - last, 0, duration(kLongestGap).count())));
  }
};

using Deadline = Clock::time_point;

inline Deadline after(std::chrono::duration<double> time) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(time);
}

/// `condition_variable::wait_until` for this clock.
template <class Predicate>
void wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, Deadline deadline,
                const Predicate& is_done) {
  while (!is_done() && Clock::now() < deadline) changed.wait_for(lock, Clock::kTick);
}

}  // namespace lockstep::detail
