#include "emulator/cudnn_library.h"

#include <algorithm>
#include <array>
#include <map>

#include <dlfcn.h>

#include "emulator/state.h"

namespace emulator {
namespace {

constinit const Card* chosen_card = nullptr;

// Whether the engine of each plan, by the plan's address, uses tensor cores.
using TensorCorePlans = std::map<cudnnBackendDescriptor_t, bool>;

void must_succeed(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 512> reason{};
  cudnnGetLastErrorString(reason.data(), reason.size());
  fail(concat("cuDNN cannot plan for a described card: ", cudnnGetErrorString(status), ": ", reason.data()));
}

// cuDNN's own serial form of a device, with an H100's figures where the heuristics hardly depend on them.
std::string to_json(const Card& card) {
  return concat(R"({"deviceName":")", card.name, R"(","deviceVer":)", 10 * card.architecture,
                R"(,"multiProcessorCount":)", card.multiprocessors, R"(,"maxSharedMemoryPerBlockOptin":)",
                card.shared_bytes_per_block, R"(,"maxCtasPerSM":)", card.blocks_per_multiprocessor,
                R"(,"maxThreadsPerSM":)", card.threads_per_multiprocessor, R"(,"l2CacheSize":)",
                card.l2_bytes,
                R"(,"warpSize":32,"maxSharedMemoryPerBlock":49152,"oversizedSharedMemoryPerBlock":0,)"
                R"("reservedSharedMemoryPerBlock":1024,"maxRegistersPerSM":65536,"maxThreadsPerBlock":1024,)"
                R"("regsPerBlock":65536,"totalGlobalMem":84978434048,"smClockRateKHz":1980000,)"
                R"("maxBlockSize":[1024,1024,64],"memClockRateKHz":2619000,"memoryBusWidth":5120,)"
                R"("maxGridSize":[2147483647,65535,65535],"supportCoopLaunch":1,"pciDeviceId":0,)"
                R"("isTccDriver":0,"cudaDeviceId":0,"driverVer":13000})");
}

// Made at the first plan, so that the code under test makes the first call of the library, as it does on a
// GPU.
cudnnBackendDescriptor_t& descriptor_of(const Card& card) {
  cudnnBackendDescriptor_t& descriptor = immortal<std::map<const Card*, cudnnBackendDescriptor_t>>()[&card];
  if (descriptor != nullptr) return descriptor;
  const std::string json = to_json(card);
  must_succeed(REAL(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &descriptor));
  must_succeed(REAL(cudnnBackendSetAttribute)(descriptor, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                              CUDNN_TYPE_CHAR, std::ssize(json), json.c_str()));
  must_succeed(REAL(cudnnBackendFinalize)(descriptor));
  return descriptor;
}

bool uses_tensor_cores(cudnnBackendDescriptor_t config) {
  cudnnBackendDescriptor_t engine = nullptr;
  std::array<cudnnBackendNumericalNote_t, CUDNN_NUMERICAL_NOTE_TYPE_COUNT> notes{};
  int64_t count = 0;
  must_succeed(REAL(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine));
  must_succeed(REAL(cudnnBackendGetAttribute)(config, CUDNN_ATTR_ENGINECFG_ENGINE,
                                              CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count,
                                              static_cast<void*>(&engine)));
  must_succeed(REAL(cudnnBackendGetAttribute)(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                              CUDNN_TYPE_NUMERICAL_NOTE, notes.size(), &count, notes.data()));
  must_succeed(REAL(cudnnBackendDestroyDescriptor)(engine));
  return std::count(notes.begin(), notes.begin() + count, CUDNN_NUMERICAL_NOTE_TENSOR_CORE) > 0;
}

}  // namespace

void* find_in_cudnn(const char* name) {
  void* function = dlsym(RTLD_NEXT, name);
  // The direct call also stops the linker from dropping the library as unused.
  if (function == nullptr) fail(concat("the cuDNN for CUDA ", cudnnGetCudartVersion(), " has no ", name));
  return function;
}

void plan_for_card(const Card& card) { chosen_card = &card; }
bool plans_for_a_card() { return chosen_card != nullptr; }

cudnnStatus_t described_card::set_attribute(cudnnBackendDescriptor_t descriptor,
                                            cudnnBackendAttributeName_t name,
                                            cudnnBackendAttributeType_t type, int64_t count,
                                            const void* elements) {
  const auto set_card_as = [&](cudnnBackendAttributeName_t attribute) {
    return REAL(cudnnBackendSetAttribute)(descriptor, attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                                          static_cast<const void*>(&descriptor_of(*chosen_card)));
  };
  if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE) return CUDNN_STATUS_SUCCESS;
  if (name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE) return set_card_as(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
  if (name == CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)
    must_succeed(set_card_as(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP));
  if (name == CUDNN_ATTR_ENGINE_OPERATION_GRAPH) must_succeed(set_card_as(CUDNN_ATTR_ENGINE_DEVICEPROP));
  if (name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG) {
    immortal<TensorCorePlans>()[descriptor] =
        uses_tensor_cores(*static_cast<const cudnnBackendDescriptor_t*>(elements));
  }
  return REAL(cudnnBackendSetAttribute)(descriptor, name, type, count, elements);
}

// An engine that is compiled at run time gets as far as loading its code, for which it needs a real driver.
cudnnStatus_t described_card::finalize(cudnnBackendDescriptor_t descriptor) {
  const cudnnStatus_t status = REAL(cudnnBackendFinalize)(descriptor);
  return status == CUDNN_STATUS_EXECUTION_FAILED_CUDA_DRIVER ? CUDNN_STATUS_NOT_SUPPORTED : status;
}

cudnnStatus_t described_card::execute(cudnnBackendDescriptor_t plan) {
  const std::lock_guard lock(state().mutex);
  ++state().counters.convolutions;
  if (immortal<TensorCorePlans>().at(plan)) ++state().counters.tensor_core_convolutions;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace emulator
