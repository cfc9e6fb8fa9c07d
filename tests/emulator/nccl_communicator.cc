#include "emulator/nccl_communicator.h"

#include <cstdlib>

#include "emulator/memory.h"

namespace emulator {
namespace {

// Callers must loop, and not just ask once.
constexpr int kPollsUntilProgress = 2;
constexpr size_t kTraceLength = 1000;

using Trace = std::deque<TracedCollective>;
using Seat = Exchange::Seat;

std::string_view nccl_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

std::string& last_nccl_error() {
  struct LastError {
    std::string text;
  };
  return immortal<LastError>().text;
}

std::vector<TracedCollective> collective_trace() {
  const std::lock_guard lock(state().mutex);
  return {immortal<Trace>().begin(), immortal<Trace>().end()};
}

Communicator::Communicator(const ncclUniqueId& id, int rank, int ranks)
    : id_(id), exchange_(id), rank_(rank), ranks_(ranks) {
  Seat& seat = exchange_.seat(rank);
  require(!seat.taken.exchange(true), ncclInvalidUsage, "rank ", rank, " has joined with this id already");
  seat.ranks = ranks;
  seat.device = device_;
  seat.host = std::hash<std::string_view>()(nccl_variable("NCCL_HOSTID"));
  seat.joined = true;
  if (nccl_variable("NCCL_NVLS_ENABLE") != "0") ++state().counters.communicators_with_nvls;
}

template <class Test>
bool Communicator::on_all_seats(Test test) const {
  for (int rank = 0; rank < ranks_; ++rank) {
    if (!test(exchange_.seat(rank))) return false;
  }
  return true;
}

ncclResult_t Communicator::poll() {
  if (error_ != ncclSuccess) return error_;
  try {
    require(!state().faults.nccl_network_down, ncclRemoteError, "the network is down");
    if (phase_ == Phase::kReady || phase_ == Phase::kFinalized) return ncclSuccess;
    if (++polls_ < kPollsUntilProgress || !step()) return ncclInProgress;
  } catch (const Refusal<ncclResult_t>& refusal) {
    print(concat("NCCL rank ", rank_, ": ", refusal.reason));
    last_nccl_error() = refusal.reason;
    return error_ = refusal.status;
  }
  polls_ = 0;
  phase_ = phase_ == Phase::kFinalizing ? Phase::kFinalized : Phase::kReady;
  return ncclSuccess;
}

bool Communicator::step() {
  require(!has_fewer_free_bytes(device_, state().faults.nccl_needs_bytes), ncclUnhandledCudaError,
          "Cuda failure 2 'out of memory'");
  if (phase_ == Phase::kJoining) return join();
  if (phase_ == Phase::kLaunching) {
    launch();
    return true;
  }
  if (!unfinished_.empty() && !try_finish(Marker(unfinished_.back()))) return false;
  exchange_.seat(rank_).finalized = true;
  return on_all_seats([](const Seat& seat) { return seat.finalized.load(); });
}

bool Communicator::join() {
  if (!on_all_seats([](const Seat& seat) { return seat.joined.load(); })) return false;
  Exchange::retire(id_);
  for (int rank = 0; rank < ranks_; ++rank) {
    const Seat& seat = exchange_.seat(rank);
    require(seat.ranks == ranks_, ncclInvalidUsage, "rank ", rank, " expects ", seat.ranks, " ranks, not ",
            ranks_);
    for (int other = 0; other < rank; ++other) {
      const Seat& earlier = exchange_.seat(other);
      require(earlier.device != seat.device || earlier.host != seat.host, ncclInvalidUsage,
              "Duplicate GPU detected: ranks ", other, " and ", rank, " are both on device ", seat.device);
    }
  }
  return true;
}

void Communicator::require_ready() const {
  require(error_ == ncclSuccess, error_, "the communicator has failed, and can only be aborted");
  require(phase_ != Phase::kFinalized, ncclInvalidArgument, "the communicator is finalized");
  require(phase_ == Phase::kReady, ncclInvalidArgument,
          "an earlier call is in progress; poll ncclCommGetAsyncError until it gives ncclSuccess");
}

void Communicator::call(const CollectiveCall& call, cudaStream_t stream) {
  require_ready();
  const int device = require_stream(stream, ncclInvalidArgument).device;
  require(device == device_, ncclInvalidArgument, "the stream belongs to device ", device,
          ", and the communicator to device ", device_);
  if (call.count > 0) Collective(call, rank_, ranks_, device_);  // NOLINT(bugprone-unused-raii): it checks
  call_ = call;
  stream_ = stream;
  phase_ = Phase::kLaunching;
}

// The stream and the memory are looked up again, since they may have gone while the call was in progress.
void Communicator::launch() {
  if (call_.count == 0) return;
  const Collective collective(call_, rank_, ranks_, device_);
  Stream& stream = require_stream(stream_, ncclInvalidArgument);
  Trace& trace = immortal<Trace>();
  if (trace.size() == kTraceLength) trace.pop_front();
  trace.push_back({collective.describe(), state().counters});
  ++state().counters.collectives;
  // A communicator's collectives run in the order of their calls, whatever their streams.
  enqueue_attempt(
      stream, [self = shared_from_this(), collective] { return self->attempt(collective); },
      unfinished_.empty() ? Marker{} : unfinished_.back());
  unfinished_.push_back(stream.end());
  ++launched_;
}

bool Communicator::attempt(const Collective& collective) {
  const int64_t index = finished_;
  if (aborted_) {
    collective.spoil();
  } else {
    if (state().faults.nccl_hangs || error_ != ncclSuccess) return false;
    if (exchange_.seat(rank_).posted == index) exchange_.post(rank_, collective.contribution());
    if (!on_all_seats([&](const Seat& seat) { return seat.posted > index; })) return false;
    std::vector<Exchange::Message> messages;
    for (int rank = 0; rank < ranks_; ++rank) {
      const std::string& call = messages.emplace_back(exchange_.read(rank, index)).call;
      if (call != messages[0].call) {
        fail(concat("NCCL would hang or corrupt memory: collective number ", index + 1, " is ",
                    messages[0].call, " on rank 0, but ", call, " on rank ", rank));
      }
    }
    collective.complete(messages);
  }
  unfinished_.pop_front();
  ++finished_;
  return true;
}

void Communicator::finalize() {
  require_ready();
  phase_ = Phase::kFinalizing;
}

void Communicator::require_finalized() const {
  require(phase_ == Phase::kFinalized, ncclInvalidUsage,
          "it could block on other ranks; call ncclCommFinalize and poll to success first, or abort");
}

void Communicator::abort() {
  aborted_ = true;
  Exchange::retire(id_);
}

bool Communicator::is_awaited() const {
  const int64_t finished = finished_;
  const Seat* own = &exchange_.seat(rank_);
  return launched_ > finished &&
         !on_all_seats([&](const Seat& seat) { return &seat == own || seat.posted <= finished; });
}

void Communicator::catch_up() {
  while (is_awaited() && try_finish(Marker(unfinished_.front()))) {
  }
}

}  // namespace emulator
