#pragma once

#include <memory>

#include <lockstep/dist/control/channel.h>

namespace lockstep::detail {

/// For ranks on one machine: a block of memory for each, which it writes and the others read. It has no name
/// in any folder, so a killed rank leaves nothing behind.
class SharedMemory {
 public:
  /// Collective. It is usable on all ranks or on none.
  SharedMemory(Channel& channel, const std::string& host, size_t bytes);

  bool is_usable() const { return !blocks_.empty(); }
  /// Only this rank's own can be written.
  char* block_of(int rank) const { return blocks_[rank].get(); }

 private:
  std::vector<std::shared_ptr<char>> blocks_;
};

}  // namespace lockstep::detail
