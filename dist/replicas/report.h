#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace lockstep::detail {

class Group;

/// What one rank holds, as it tells the others before gradients are reduced. All ranks decide from the same
/// reports, so they start the same collectives whatever each one's backward reached.
struct Report {
  using Flags = uint16_t;
  /// Of a parameter. A buffer can only be `kWritten`.
  enum Flag : Flags {
    kFrozen = 1,
    kWanted = 2,        ///< by the call at hand
    kPlain = 4,         ///< it has a gradient from backward calls without weights, or is about to
    kWeighted = 8,      ///< the same, with weights
    kUnsent = 16,       ///< that gradient has yet to be reduced
    kWritten = 32,      ///< by something other than an optimizer, since the last step; or due for an audit
    kSpoiled = 64,      ///< its gradient, by a backward that failed
    kPartial = 128,     ///< its gradient holds this rank's piece of a sharded sum
    kAddedTo = 256,     ///< and no longer that alone
    kLostPieces = 512,  ///< some rank has dropped its piece of that sum, and another has not
    kUncut = 1024,      ///< it is sharded, and an optimizer of it needs whole tensors
  };

  /// Of the loss scales that the call concerns; see loss_scales.h.
  struct Scales {
    int64_t count = 0;              ///< once merged, -1 if the ranks' counts differ
    uint64_t growth_intervals = 0;  ///< a digest
    int32_t is_used = 0;
    int16_t may_differ = 0;
    int16_t new_backward = 0;
  };

  struct Facts {
    uint64_t layout = 0;  ///< a digest of the buckets
    int64_t bytes = 0;    ///< that it has communicated so far
    uint64_t tensors = 0;
    uint64_t has_local_gradient = 0;
    Scales scales = {};
  };

  Facts facts = {};
  std::vector<Flags> flags = {};  ///< per tensor
  std::string uncovered = {};     ///< a parameter whose gradient would stay local by mistake
};

/// Collective: the ranks' reports, checked against each other and merged into one. `op` starts the errors,
/// and `name_of` names the tensor that a flag belongs to.
Report merge_reports(Group& group, const char* op, const std::string& action, Report own,
                     const std::function<std::string(size_t tensor)>& name_of);

}  // namespace lockstep::detail
