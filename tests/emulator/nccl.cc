// NCCL's calls, for ranks in one process or several on this machine.
#include <chrono>
#include <map>
#include <thread>

#include "emulator/nccl_communicator.h"

using namespace emulator;

namespace {

using Kind = CollectiveCall::Kind;

// Stream work runs only on demand, and here the demand may come from another process, while this one's host
// is busy or waits for something else.
void serve_other_ranks(const std::stop_token& stop, const std::shared_ptr<Communicator>& communicator) {
  while (!stop.stop_requested()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    if (!communicator->is_awaited()) continue;
    const std::lock_guard lock(state().mutex);
    communicator->catch_up();
  }
}

struct NcclHandle {
  std::shared_ptr<Communicator> communicator;
  std::jthread server;
};

using NcclHandles = std::map<ncclComm_t, NcclHandle>;

Communicator& require_communicator(ncclComm_t handle) {
  const auto found = immortal<NcclHandles>().find(handle);
  require(found != immortal<NcclHandles>().end(), ncclInvalidArgument,
          "the communicator is null, destroyed or aborted");
  return *found->second.communicator;
}

template <class Body>
ncclResult_t nccl_call(const char* name, Body body) {
  return api_call<ncclResult_t>(name, [&] {
    try {
      return body();
    } catch (const Refusal<ncclResult_t>& refusal) {
      last_nccl_error() = refusal.reason;
      throw;
    }
  });
}

ncclResult_t collective(const char* name, const CollectiveCall& call, ncclComm_t handle,
                        cudaStream_t stream) {
  return nccl_call(name, [&] {
    require_communicator(handle).call(call, stream);
    return ncclInProgress;
  });
}

template <class Prepare>
ncclResult_t free_handle(const char* name, ncclComm_t handle, Prepare prepare) {
  NcclHandles::node_type freed;  // outside the lock, which its thread may need before it can end
  return nccl_call(name, [&] {
    prepare(require_communicator(handle));
    freed = immortal<NcclHandles>().extract(handle);
    return ncclSuccess;
  });
}

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_call(__func__, [&] {
    *id = Exchange::create();
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return nccl_call(__func__, [&] {
    const ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;
    require(config != nullptr && config->magic == initial.magic && config->size == initial.size,
            ncclInvalidArgument, "the configuration does not start from NCCL_CONFIG_INITIALIZER");
    require(config->blocking == 0, ncclInvalidUsage, "a blocking communicator cannot be aborted safely");
    require(ranks <= Exchange::kMaxRanks, ncclInvalidArgument, "there are only ", kDeviceCount, " devices");
    require(rank >= 0 && rank < ranks, ncclInvalidArgument, "there is no rank ", rank, " among ", ranks);
    const auto communicator = std::make_shared<Communicator>(id, rank, ranks);
    *handle = reinterpret_cast<ncclComm_t>(communicator.get());
    immortal<NcclHandles>().emplace(
        *handle,
        NcclHandle{communicator, ranks > 1 ? std::jthread(serve_other_ranks, communicator) : std::jthread()});
    return ncclInProgress;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* result) {
  return nccl_call(__func__, [&] {
    *result = require_communicator(handle).poll();
    return ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  return nccl_call(__func__, [&] {
    require_communicator(handle).finalize();
    return ncclInProgress;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return free_handle(__func__, handle, [](const Communicator& communicator) {
    communicator.require_finalized();
    ++state().counters.communicators_destroyed;
  });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  const auto blocks = [] {
    const std::lock_guard lock(state().mutex);
    return state().faults.nccl_abort_blocks;
  };
  while (blocks()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  return free_handle(__func__, handle, [](Communicator& communicator) {
    communicator.abort();
    ++state().counters.communicators_aborted;
  });
}

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t handle, cudaStream_t stream) {
  return collective(__func__, {Kind::kAllReduce, send, receive, count, type, op}, handle, stream);
}

ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, cudaStream_t stream) {
  return collective(__func__, {Kind::kBroadcast, send, receive, count, type, ncclSum, root}, handle, stream);
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  return collective(__func__, {Kind::kAllGather, send, receive, count, type}, handle, stream);
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  return collective(__func__, {Kind::kReduceScatter, send, receive, count, type, op}, handle, stream);
}

const char* ncclGetLastError(ncclComm_t /*handle*/) {
  thread_local std::string copy;
  const std::lock_guard lock(state().mutex);
  copy = last_nccl_error();
  return copy.c_str();
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess:
      return "no error";
    case ncclUnhandledCudaError:
      return "unhandled cuda error";
    case ncclSystemError:
      return "system error";
    case ncclInvalidArgument:
      return "invalid argument";
    case ncclInvalidUsage:
      return "invalid usage";
    case ncclRemoteError:
      return "remote error";
    case ncclInProgress:
      return "in progress";
    default:
      return "unknown result";
  }
}
