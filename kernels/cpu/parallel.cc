#include <algorithm>
#include <exception>

#include <omp.h>
#include <pthread.h>

#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/device.h>
#include <lockstep/kernels/runtime/fail.h>
#if __has_include(<sys/single_threaded.h>)
#include <sys/single_threaded.h>
#endif

namespace lockstep {

namespace {

thread_local bool has_started_team = false;
/// Set in a child of `fork`, where OpenMP would wait for ever for the threads that this one had in the
/// parent.
thread_local bool has_lost_team = false;

/// The program's own OpenMP code may have started a team too.
bool may_have_team() {
#if __has_include(<sys/single_threaded.h>)
  if (__libc_single_threaded == 0) return true;
#endif
  return has_started_team;
}

[[maybe_unused]] const int kWatchesForks = pthread_atfork([] { has_started_team = may_have_team(); }, nullptr,
                                                          [] { has_lost_team = has_started_team; });

}  // namespace

int get_num_threads() { return omp_get_max_threads(); }

void set_num_threads(int count) {
  constexpr int kMostThreads = 4096;  // OpenMP ends the process if it cannot start a thread
  if (count < 1 || count > kMostThreads)
    detail::fail("set_num_threads: the count must be 1 to ", kMostThreads, ", got ", count);
  omp_set_num_threads(count);
}

void kernels::cpu::run_in_parallel(int64_t count, int64_t most_threads, RangeFunction function,
                                   const void* context) {
  if (omp_in_parallel() != 0 || omp_get_max_threads() == 1 || has_lost_team)
    return function(context, 0, count);
  has_started_team = true;
  std::exception_ptr failure;
  // The team keeps its full size, because OpenMP ends and restarts threads when the size changes.
#pragma omp parallel
  {
    const int64_t threads = std::min<int64_t>(most_threads, omp_get_num_threads());
    const int64_t thread = omp_get_thread_num();
    try {
      if (thread < threads) function(context, count * thread / threads, count * (thread + 1) / threads);
    } catch (...) {
#pragma omp critical(lockstep_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lockstep
