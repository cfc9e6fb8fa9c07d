#include <exception>

#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/accelerator/all_ranks.h>

namespace lockstep::detail {

Answers gather_from_all_ranks(const dist::ProcessGroup& group, const std::string& action,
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
  Answers outcomes;
  try {
    outcomes = group.impl().agree(action, outcome);
  } catch (const Error&) {
    // The others may have gone on to a collective in `work`, which is only a result of the failure here.
    if (!failure) throw;
  }
  if (failure) std::rethrow_exception(failure);
  for (auto& [rank, count, text] : outcomes) {
    const bool failed = text.starts_with(kFailed);
    text.erase(0, 1);
    if (failed) fail(text, " (on rank ", rank, ")");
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
