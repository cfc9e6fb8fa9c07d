#pragma once

namespace lockstep::detail {

/// While any of these exists, SIGTERM and Ctrl-C are noted instead of ending the process; a second Ctrl-C
/// still ends it. The last one to go puts the previous handlers back, and the note is then forgotten.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  bool received() const;
};

}  // namespace lockstep::detail
