#include <exception>

#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/accelerator/all_ranks.h>

namespace lockstep::detail {

std::vector<std::string> gather_from_all_ranks(const dist::ProcessGroup& group, const std::string& action,
                                               const std::function<std::string()>& work) {
  constexpr char kDone = '+';
  constexpr char kFailed = '-';
  std::exception_ptr failure;
  std::string outcome;
  try {
    outcome = kDone + work();
  } catch (const dist::MismatchError&) {
    throw;  // from a collective in `work`, so every rank has it already
  } catch (const std::exception& error) {
    failure = std::current_exception();
    outcome = kFailed + std::string(error.what());
  }
  std::vector<std::string> outcomes;
  try {
    outcomes = group.impl().agree(action, outcome);
  } catch (const Error&) {
    // The others may have gone on to a collective in `work`, which is only a result of the failure here.
    if (!failure) throw;
  }
  if (failure) std::rethrow_exception(failure);
  for (size_t rank = 0; rank < outcomes.size(); ++rank) {
    const bool failed = outcomes[rank].starts_with(kFailed);
    outcomes[rank].erase(0, 1);
    if (failed) fail(outcomes[rank], " (on rank ", rank, ")");
  }
  return outcomes;
}

void run_on_all_ranks(const dist::ProcessGroup& group, const std::string& action,
                      const std::function<void()>& work) {
  gather_from_all_ranks(group, action, [&] {
    work();
    return std::string();
  });
}

}  // namespace lockstep::detail
