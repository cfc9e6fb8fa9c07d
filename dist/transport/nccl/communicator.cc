#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>

#include <lockstep/dist/transport/nccl/communicator.h>
#include <lockstep/dist/transport/nccl/environment.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

using kernels::cuda::Backoff;

// What the ranks had all started before the group broke can still finish, and its results are good.
constexpr dist::Seconds kGraceWhenBroken{0.5};
// Finalizing waits for the other ranks, which may have work of their own left. Ours is done, so an abort
// loses nothing.
constexpr dist::Seconds kLongestFinalize{5};

constexpr char kIdMark = '=';

// Empty, or the mark and an id, or why this rank cannot go on.
std::string make_offer(int rank) {
  if (std::string problem = prepare_nccl_environment(); !problem.empty()) return problem;
  if (rank != 0) return {};
  ncclUniqueId id;
  const ncclResult_t result = ncclGetUniqueId(&id);
  if (result != ncclSuccess) return concat("ncclGetUniqueId: ", ncclGetErrorString(result));
  return kIdMark + std::string(id.internal, sizeof id.internal);
}

ncclUniqueId share_new_id(Group& group) {
  const Answers offers = group.agree("a first collective on a GPU", make_offer(group.rank()));
  for (const auto& [rank, count, offer] : offers) {
    const bool fits =
        rank == 0 ? offer.size() == 1 + sizeof(ncclUniqueId) && offer[0] == kIdMark : offer.empty();
    if (!fits) fail("cannot start NCCL on rank ", rank, ": ", offer);
  }
  ncclUniqueId id;
  std::memcpy(id.internal, &offers.front().payload[1], sizeof id.internal);
  return id;
}

}  // namespace

void Communicator::connect(Device device) {
  kernels::cuda::activate(device);
  // NCCL allocates outside our cache. One rank cannot repeat a start that failed, so the room is made first.
  empty_cache(device);
  const ncclUniqueId id = share_new_id(group_);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const std::lock_guard lock(mutex_);
  try {
    ncclComm_t handle = nullptr;
    const ncclResult_t result =
        ncclCommInitRankConfig(&handle, group_.world_size(), id, group_.rank(), &config);
    handle_.reset(handle);
    complete(result, concat("NCCL's start on ", device));
  } catch (...) {
    abort(std::current_exception());
    throw;
  }
}

void Communicator::issue(const std::string& what, const kernels::cuda::Stream& stream, const Call& call) {
  std::unique_lock lock(mutex_);
  try {
    if (failure_) std::rethrow_exception(failure_);
    complete(call(handle_.get()), what);
    if (unfinished_.empty()) oldest_since_ = Clock::now();
    unfinished_.push_back({what, nullptr});
    lock.unlock();
    auto end = std::make_shared<const kernels::cuda::Event>(stream);
    lock.lock();
    if (failure_) std::rethrow_exception(failure_);
    unfinished_.back().end = std::move(end);
  } catch (...) {
    if (!lock) lock.lock();
    abort(std::current_exception());
    reported_ = true;
    throw;
  }
}

bool Communicator::poll() {
  supervise();
  const std::lock_guard lock(mutex_);
  if (!lost_work_) return !unfinished_.empty();
  reported_ = true;
  std::rethrow_exception(failure_);
}

bool Communicator::supervise() noexcept {
  forget_finished_work();
  return abort_if_overdue();
}

void Communicator::forget_finished_work() noexcept {
  std::unique_lock lock(mutex_);
  try {
    while (!unfinished_.empty() && unfinished_.front().end) {
      const std::shared_ptr<const kernels::cuda::Event> end = unfinished_.front().end;
      lock.unlock();
      if (!end->done()) return;
      lock.lock();
      // Another thread may have seen it first, or aborted.
      if (unfinished_.empty() || unfinished_.front().end != end) continue;
      unfinished_.pop_front();
      oldest_since_ = Clock::now();
    }
  } catch (...) {
    if (!lock) lock.lock();
    abort(std::current_exception());
  }
}

bool Communicator::abort_if_overdue() noexcept {
  const std::lock_guard lock(mutex_);
  if (unfinished_.empty()) return false;
  try {
    const std::string& what = unfinished_.front().what;
    if (const ncclResult_t result = state(); result != ncclSuccess && result != ncclInProgress)
      raise(result, what);
    check_progress(what, oldest_since_);
  } catch (...) {
    abort(std::current_exception());
  }
  return !unfinished_.empty();
}

std::exception_ptr Communicator::close(bool at_once) noexcept {
  for (const Backoff backoff; supervise() && !at_once;) backoff.rest();
  const std::lock_guard lock(mutex_);
  if (!unfinished_.empty()) {
    group_.abandon(concat("an exception ended its group during ", unfinished_.front().what));
  } else if (handle_ && !at_once) {
    finalize();
  }
  handle_.reset();
  unfinished_.clear();
  return std::exchange(lost_work_, false) && !reported_ && !at_once ? failure_ : nullptr;
}

ncclResult_t Communicator::state() const {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t query = ncclCommGetAsyncError(handle_.get(), &state);
  return query == ncclSuccess ? state : query;
}

void Communicator::raise(ncclResult_t result, const std::string& what) {
  const std::string_view last_error = ncclGetLastError(handle_.get());
  const std::string cause =
      concat(" (NCCL: ", ncclGetErrorString(result), last_error.empty() ? "" : ": ", last_error, ")");
  const auto mentions = [&](const char* words) { return cause.find(words) != std::string::npos; };
  if (result == ncclRemoteError || result == ncclSystemError) group_.fail_waiting(what + cause);

  // NCCL has no status for a failed allocation. It quotes CUDA, or says "Failed to CUDA calloc" or the like.
  const bool out_of_memory =
      result == ncclUnhandledCudaError && (mentions("out of memory") || mentions("Failed to CUDA"));
  std::string why =
      concat(out_of_memory ? "out of memory: " : "", what, " failed on rank ", group_.rank(), cause);
  if (out_of_memory) why += "; the group is broken, so start the job again with a smaller batch";
  if (mentions("Duplicate GPU"))
    why += "; each rank needs a GPU of its own, such as Device::cuda(group.local_rank())";
  group_.abandon(why);
  if (out_of_memory) throw OutOfMemoryError(why);
  throw dist::CommunicationError(why);
}

// Until the state is success, the call's kernel may not be on its stream, and NCCL takes no other call.
void Communicator::complete(ncclResult_t result, const std::string& what) {
  const Clock::time_point start = Clock::now();
  for (const Backoff backoff; result == ncclInProgress && (result = state()) == ncclInProgress;) {
    check_progress(what, start);
    backoff.rest();
  }
  if (result != ncclSuccess) raise(result, what);
}

void Communicator::check_progress(const std::string& what, Clock::time_point since) {
  const Clock::time_point now = Clock::now();
  if (now - since > group_.timeout()) group_.fail_waiting(what);
  try {
    group_.check();
  } catch (const Error&) {
    if (!broken_since_) broken_since_ = now;
    if (now - *broken_since_ > kGraceWhenBroken) throw;
  }
}

void Communicator::abort(const std::exception_ptr& reason) noexcept {
  if (failure_) return;
  failure_ = reason;
  lost_work_ = !unfinished_.empty();
  handle_.reset();
  unfinished_.clear();
}

void Communicator::finalize() noexcept {
  const Clock::time_point start = Clock::now();
  const dist::Seconds patience = std::min(group_.timeout(), kLongestFinalize);
  try {
    group_.check();
    ncclResult_t result = ncclCommFinalize(handle_.get());
    for (const Backoff backoff; result == ncclInProgress && (result = state()) == ncclInProgress;) {
      if (Clock::now() - start > patience) return;
      group_.check();
      backoff.rest();
    }
    if (result == ncclSuccess) ncclCommDestroy(handle_.release());
  } catch (const Error&) {
    return;  // a broken group's communicator is aborted
  }
}

}  // namespace lockstep::detail
