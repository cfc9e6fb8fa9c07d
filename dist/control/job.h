#pragma once

#include <lockstep/dist/process_group.h>

namespace lockstep::detail {

/// This process's rank, and where it finds rank 0. By default, a process alone.
struct Job {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  dist::Seconds timeout{300};
  std::string master_addr = "127.0.0.1";
  int master_port = 29500;
  std::string token = {};
  /// Where `lockstep-run` hears which rank broke the group. Empty under other launchers.
  std::string launcher_mailbox = {};
};

/// The options, completed from the launcher's environment variables, and checked.
Job describe_job(const dist::ProcessGroupOptions& options);

void check_timeout(const char* op, dist::Seconds timeout);

/// "rank 1", "ranks 1, 2 and 5" or "ranks 0 to 6 and 8 to 255". The ranks are in ascending order.
std::string name_ranks(const std::vector<int>& ranks);

}  // namespace lockstep::detail
