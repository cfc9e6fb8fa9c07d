#pragma once

#include <functional>

#include <lockstep/core/autograd/answer.h>
#include <lockstep/dist/process_group.h>

namespace lockstep::detail {

/// Collective: runs `work` here, and returns what it gave on each rank. If it throws on any rank, all throw,
/// even if it has collectives of its own.
/// `action` completes "rank 1 called ...".
Answers gather_from_all_ranks(const dist::ProcessGroup& group, const std::string& action,
                              const std::function<std::string()>& work);
/// The same for work without a result.
void run_on_all_ranks(const dist::ProcessGroup& group, const std::string& action,
                      const std::function<void()>& work);

}  // namespace lockstep::detail
