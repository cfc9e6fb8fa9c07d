// The memory through which the ranks of one communicator meet. It has no name in any file system, so
// nothing is left behind however they end.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include <nccl.h>

#include "emulator/state.h"

namespace emulator {

class Exchange {
 public:
  static constexpr int kMaxRanks = kDeviceCount;

  /// What one rank shows the others.
  struct Seat {
    std::atomic<bool> taken;
    int ranks;
    int device;
    size_t host;               ///< A hash of NCCL_HOSTID.
    std::atomic<bool> joined;  ///< Set after the three above.
    std::atomic<int64_t> posted;
    std::atomic<bool> finalized;
  };

  /// A rank's share of one collective.
  struct Message {
    std::string call;
    std::vector<std::byte> data;
    /// Its `Allocation::written` flags, if it has any.
    std::vector<uint8_t> written;
  };

  /// Makes an exchange that others can open while this process lives, and until `retire`.
  static ncclUniqueId create();
  /// Does nothing in another process than the id's maker.
  static void retire(const ncclUniqueId& id);

  /// Refuses an id that cannot be opened.
  explicit Exchange(const ncclUniqueId& id);
  ~Exchange();
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  Seat& seat(int rank) const { return seats_[rank]; }

  /// A rank may post its next message once it has read everybody's last one.
  void post(int rank, const Message& message) const;
  /// The rank's message number `index`, counted from 0.
  Message read(int rank, int64_t index) const;

 private:
  int descriptor_ = -1;
  Seat* seats_ = nullptr;
};

}  // namespace emulator
