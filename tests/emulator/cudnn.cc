// cuDNN's entry points. Descriptors that work without a GPU go to the real library, which validates them.
// Handles are stand-ins, and so is everything from the heuristic to the plan, unless a card has been
// described to the real library (cudnn_library.h).
#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <span>
#include <utility>

#include <cudnn.h>

#include "emulator/cudnn_descriptor.h"
#include "emulator/cudnn_engines.h"
#include "emulator/cudnn_library.h"
#include "emulator/memory.h"
#include "emulator/state.h"
#include "emulator/streams.h"

using namespace emulator;

namespace {

constexpr cudnnStatus_t kBadParam = CUDNN_STATUS_BAD_PARAM;
constexpr cudnnStatus_t kNoMemory = CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;

struct CudnnHandle {
  int device;
  cudaStream_t stream = nullptr;
};

using CudnnHandles = std::map<cudnnHandle_t, std::unique_ptr<CudnnHandle>>;
using Descriptors = std::map<cudnnBackendDescriptor_t, std::shared_ptr<Descriptor>>;

void check_real(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 512> reason{};
  cudnnGetLastErrorString(reason.data(), reason.size());
  refuse(status, "cuDNN says ", cudnnGetErrorString(status), ": ", reason.data());
}

bool cudnn_lacks_memory() { return has_fewer_free_bytes(current_device, state().faults.cudnn_needs_bytes); }

bool query_fails(cudnnBackendAttributeName_t name, int64_t room) {
  const CudnnQuery failing = state().faults.failing_cudnn_query;
  switch (name) {
    case CUDNN_ATTR_ENGINEHEUR_RESULTS:
      return failing == (room == 0 ? CudnnQuery::kConfigCount : CudnnQuery::kConfigs);
    case CUDNN_ATTR_ENGINECFG_ENGINE:
      return failing == CudnnQuery::kEngine;
    case CUDNN_ATTR_ENGINE_NUMERICAL_NOTE:
      return failing == CudnnQuery::kNotes;
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE:
      return failing == CudnnQuery::kWorkspace;
    default:
      return false;
  }
}

bool is_stand_in(cudnnBackendDescriptorType_t type) {
  return type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR || type == CUDNN_BACKEND_ENGINECFG_DESCRIPTOR ||
         type == CUDNN_BACKEND_ENGINE_DESCRIPTOR || type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR;
}

CudnnHandle& require_handle(cudnnHandle_t handle) {
  const auto found = immortal<CudnnHandles>().find(handle);
  require(found != immortal<CudnnHandles>().end(), kBadParam, "the handle is null or has been destroyed");
  return *found->second;
}

CudnnHandle& require_current_handle(cudnnHandle_t handle) {
  CudnnHandle& found = require_handle(handle);
  require(found.device == current_device, kBadParam, "the handle belongs to device ", found.device,
          ", but the current device is ", current_device);
  return found;
}

const std::shared_ptr<Descriptor>& require_descriptor(cudnnBackendDescriptor_t handle) {
  const auto found = immortal<Descriptors>().find(handle);
  require(found != immortal<Descriptors>().end(), kBadParam, "a descriptor is null or has been destroyed");
  return found->second;
}

Descriptor& require_descriptor(cudnnBackendDescriptor_t handle, cudnnBackendDescriptorType_t type) {
  Descriptor& descriptor = *require_descriptor(handle);
  require(descriptor.type == type, CUDNN_STATUS_BAD_PARAM_DESCRIPTOR_TYPE, "a descriptor has type ",
          descriptor.type, " instead of ", type);
  return descriptor;
}

void require_finalized(const Descriptor& descriptor) {
  require(descriptor.finalized, CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED, "a descriptor of type ",
          descriptor.type, " has not been finalised");
}

size_t width_of(cudnnBackendAttributeType_t type) {
  if (type == CUDNN_TYPE_BOOLEAN || type == CUDNN_TYPE_CHAR) return 1;
  if (type == CUDNN_TYPE_FRACTION) return sizeof(cudnnFraction_t);
  const bool wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_DOUBLE || type == CUDNN_TYPE_VOID_PTR ||
                    type == CUDNN_TYPE_HANDLE || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  return wide ? 8 : 4;
}

struct Rule {
  cudnnBackendDescriptorType_t owner;
  cudnnBackendAttributeName_t name;
  cudnnBackendAttributeType_t type;
};

constexpr std::array kSettable = {
    Rule{CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE},
    Rule{CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH,
         CUDNN_TYPE_BACKEND_DESCRIPTOR},
    Rule{CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE},
    Rule{CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG,
         CUDNN_TYPE_BACKEND_DESCRIPTOR},
};

constexpr std::array kReadable = {
    Rule{CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR},
    Rule{CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR},
    Rule{CUDNN_BACKEND_ENGINE_DESCRIPTOR, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64},
    Rule{CUDNN_BACKEND_ENGINE_DESCRIPTOR, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE},
    Rule{CUDNN_BACKEND_ENGINE_DESCRIPTOR, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE},
    Rule{CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64},
};

void require_rule(std::span<const Rule> rules, const Rule& use) {
  const auto rule = std::ranges::find(rules, use.name, &Rule::name);
  require(rule != rules.end() && rule->owner == use.owner, kBadParam, "this use of attribute ", use.name,
          " on a descriptor of type ", use.owner, " is wrong or not emulated");
  require(rule->type == use.type, CUDNN_STATUS_BAD_PARAM_ATTRIBUTE_TYPE, "attribute ", use.name, " has type ",
          rule->type, ", not ", use.type);
}

void finalize_heuristic(Descriptor& heuristic) {
  const auto mode = heuristic.value<int32_t>(CUDNN_ATTR_ENGINEHEUR_MODE);
  require(mode >= 0 && mode < CUDNN_HEUR_MODES_COUNT, kBadParam, "there is no heuristic mode ", mode);
  const Descriptor& graph = heuristic.child(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
  require(graph.type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, kBadParam,
          "the graph is no operation graph");
  heuristic.problem = read_convolution_problem(graph);
  if (heuristic.problem) {
    heuristic.engines = engines_for(*heuristic.problem, static_cast<cudnnBackendHeurMode_t>(mode));
  }
}

// False is no misuse: a real heuristic also ranks engines that then cannot be planned.
bool finalize_plan(Descriptor& plan) {
  const Descriptor& config = plan.child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  require(config.type == CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, kBadParam, "the config is no engine config");
  plan.device = require_current_handle(plan.value<cudnnHandle_t>(CUDNN_ATTR_EXECUTION_PLAN_HANDLE)).device;
  plan.problem = config.problem;
  plan.engines = config.engines;
  return plan.engines.front()->can_be_planned;
}

// Where cudnnBackendGetAttribute puts its answer. Without room for values, it only counts them.
struct Answer {
  int64_t room;
  int64_t* count;
  void* elements;

  size_t accept(size_t available) const {
    const bool counting = room == 0 || elements == nullptr;
    const size_t given = counting ? 0 : std::min<size_t>(available, room);
    if (count != nullptr) *count = static_cast<int64_t>(counting ? available : given);
    return given;
  }

  template <class T>
  void give(const std::vector<T>& values) const {
    std::copy_n(values.begin(), accept(values.size()), static_cast<T*>(elements));
  }

  // cuDNN fills descriptors that the caller has created.
  void give_engines(const Descriptor& source, cudnnBackendDescriptorType_t type) const {
    const size_t given = accept(source.engines.size());
    for (size_t i = 0; i < given; ++i) {
      Descriptor& target = require_descriptor(static_cast<cudnnBackendDescriptor_t*>(elements)[i], type);
      target.problem = source.problem;
      target.engines = {source.engines[i]};
      target.finalized = true;
    }
  }
};

void read_stand_in(const Descriptor& descriptor, cudnnBackendAttributeName_t name, const Answer& answer) {
  switch (name) {
    case CUDNN_ATTR_ENGINEHEUR_RESULTS:
      return answer.give_engines(descriptor, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    case CUDNN_ATTR_ENGINECFG_ENGINE:
      return answer.give_engines(descriptor, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    case CUDNN_ATTR_ENGINE_GLOBAL_INDEX:
      return answer.give(std::vector{descriptor.engines.front()->index});
    case CUDNN_ATTR_ENGINE_NUMERICAL_NOTE:
      return answer.give(descriptor.engines.front()->numerical_notes());
    case CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE:
      return answer.give(std::vector<cudnnBackendBehaviorNote_t>{});
    default:
      return answer.give(std::vector{descriptor.problem->workspace_size()});
  }
}

}  // namespace

// Without the lock, which the caller holds if it is the real library.
size_t cudnnGetVersion() {
  const size_t chosen = state().faults.cudnn_version;
  return chosen != 0 ? chosen : REAL(cudnnGetVersion)();
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return api_call<cudnnStatus_t>(__func__, [&] {
    if (state().faults.no_driver) return CUDNN_STATUS_NOT_INITIALIZED;
    if (cudnn_lacks_memory()) return kNoMemory;
    auto created = std::make_unique<CudnnHandle>(CudnnHandle{.device = current_device});
    *handle = reinterpret_cast<cudnnHandle_t>(created.get());
    immortal<CudnnHandles>().emplace(*handle, std::move(created));
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  return api_call<cudnnStatus_t>(__func__, [&] {
    require_handle(handle);
    immortal<CudnnHandles>().erase(handle);
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return api_call<cudnnStatus_t>(__func__, [&] {
    CudnnHandle& found = require_handle(handle);
    require(require_stream(stream, kBadParam).device == found.device, CUDNN_STATUS_BAD_PARAM_STREAM_MISMATCH,
            "the stream and the handle belong to different devices");
    found.stream = stream;
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  return api_call<cudnnStatus_t>(__func__, [&] {
    *stream = require_current_handle(handle).stream;
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* handle) {
  if (plans_for_a_card()) return REAL(cudnnBackendCreateDescriptor)(type, handle);
  return api_call<cudnnStatus_t>(__func__, [&] {
    auto descriptor = std::make_shared<Descriptor>(Descriptor{.type = type});
    if (is_stand_in(type)) {
      *handle = descriptor.get();
    } else {
      check_real(REAL(cudnnBackendCreateDescriptor)(type, handle));
    }
    immortal<Descriptors>().emplace(*handle, std::move(descriptor));
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
  if (plans_for_a_card()) return REAL(cudnnBackendDestroyDescriptor)(handle);
  return api_call<cudnnStatus_t>(__func__, [&] {
    if (!is_stand_in(require_descriptor(handle)->type))
      check_real(REAL(cudnnBackendDestroyDescriptor)(handle));
    immortal<Descriptors>().erase(handle);
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* elements) {
  if (plans_for_a_card()) return described_card::set_attribute(handle, name, type, count, elements);
  return api_call<cudnnStatus_t>(__func__, [&] {
    Descriptor& descriptor = *require_descriptor(handle);
    require(!descriptor.finalized, kBadParam, "the descriptor has been finalised");
    require(count > 0 && elements != nullptr, kBadParam, "attribute ", name, " is given no values");
    Descriptor::Attribute attribute{.type = type, .bytes = {}, .descriptors = {}};
    for (int64_t i = 0; type == CUDNN_TYPE_BACKEND_DESCRIPTOR && i < count; ++i) {
      attribute.descriptors.push_back(
          require_descriptor(static_cast<const cudnnBackendDescriptor_t*>(elements)[i]));
      require_finalized(*attribute.descriptors.back());
    }
    if (is_stand_in(descriptor.type)) {
      require_rule(kSettable, {descriptor.type, name, type});
      require(count == 1, kBadParam, "attribute ", name, " takes one value");
    } else if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE && type == CUDNN_TYPE_HANDLE) {
      // The real library must never see a stand-in's handle, and finalises a graph without one.
      require_handle(*static_cast<const cudnnHandle_t*>(elements));
    } else {
      check_real(REAL(cudnnBackendSetAttribute)(handle, name, type, count, elements));
    }
    const auto* bytes = static_cast<const std::byte*>(elements);
    attribute.bytes.assign(bytes, bytes + count * width_of(type));
    descriptor.attributes.insert_or_assign(name, std::move(attribute));
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  if (plans_for_a_card()) return described_card::finalize(handle);
  return api_call<cudnnStatus_t>(__func__, [&] {
    Descriptor& descriptor = *require_descriptor(handle);
    if (descriptor.type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) {
      if (const int status = state().faults.cudnn_planning_status) return static_cast<cudnnStatus_t>(status);
      finalize_heuristic(descriptor);
    } else if (descriptor.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
      if (!finalize_plan(descriptor)) return CUDNN_STATUS_NOT_SUPPORTED_SHAPE;
      if (cudnn_lacks_memory()) return kNoMemory;
    } else if (is_stand_in(descriptor.type)) {
      require(descriptor.finalized, kBadParam, "only engines that come from the heuristic are emulated");
    } else {
      check_real(REAL(cudnnBackendFinalize)(handle));
    }
    descriptor.finalized = true;
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t* count,
                                       void* elements) {
  if (plans_for_a_card()) return REAL(cudnnBackendGetAttribute)(handle, name, type, room, count, elements);
  return api_call<cudnnStatus_t>(__func__, [&] {
    const Descriptor& descriptor = *require_descriptor(handle);
    if (!is_stand_in(descriptor.type)) {
      check_real(REAL(cudnnBackendGetAttribute)(handle, name, type, room, count, elements));
      return CUDNN_STATUS_SUCCESS;
    }
    require(descriptor.finalized, CUDNN_STATUS_NOT_INITIALIZED, "the descriptor has not been finalised");
    require(room >= 0, kBadParam, "the requested count is negative");
    require_rule(kReadable, {descriptor.type, name, type});
    if (query_fails(name, room)) return CUDNN_STATUS_NOT_SUPPORTED;
    read_stand_in(descriptor, name, {room, count, elements});
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan_handle,
                                  cudnnBackendDescriptor_t pack_handle) {
  if (plans_for_a_card()) return described_card::execute(plan_handle);
  return api_call<cudnnStatus_t>(__func__, [&] {
    Stream& stream = require_current_stream(require_current_handle(handle).stream, kBadParam);
    const auto& plan = require_descriptor(plan_handle, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    const auto& pack = require_descriptor(pack_handle, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    require_finalized(plan);
    require_finalized(pack);
    require(plan.device == current_device, kBadParam, "the plan was made for device ", plan.device);
    auto work = bind_convolution(plan, pack);
    if (cudnn_lacks_memory()) return kNoMemory;
    if (const int status = state().faults.cudnn_running_status) return static_cast<cudnnStatus_t>(status);
    if (state().faults.declined_convolutions > 0) {
      --state().faults.declined_convolutions;
      return CUDNN_STATUS_NOT_SUPPORTED_SHAPE;
    }
    enqueue(stream, std::move(work));
    Counters& counters = state().counters;
    ++counters.convolutions;
    if (plan.engines.front()->tensor_core) ++counters.tensor_core_convolutions;
    counters.last_convolution_engine = plan.engines.front()->index;
    return CUDNN_STATUS_SUCCESS;
  });
}
