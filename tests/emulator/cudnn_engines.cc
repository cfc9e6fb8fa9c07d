#include "emulator/cudnn_engines.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "emulator/counting.h"
#include "emulator/settings.h"
#include "emulator/state.h"

namespace emulator {
namespace {

constexpr cudnnStatus_t kUnsupported = CUDNN_STATUS_NOT_SUPPORTED;
constexpr size_t kWorkspaceAlignment = 16;

constexpr Engine kUnplannable{.index = 0, .can_be_planned = false};
constexpr Engine kNondeterministic{.index = 1, .nondeterministic = true};
constexpr Engine kDownConverting{.index = 2, .down_converts = true};
constexpr Engine kTensorCore{.index = 3, .tensor_core = true};
constexpr Engine kPlain{.index = 4};

// The engines of cuDNN's errata, each as it is when sound and when not. Their notes are the same.
constexpr std::array<Engine, 2> kEngine5{{{.index = 5}, {.index = 5, .defective = true}}};
constexpr std::array<Engine, 2> kEngine58{{{.index = 58}, {.index = 58, .defective = true}}};
constexpr std::array<Engine, 2> kEngine63{{{.index = 63}, {.index = 63, .defective = true}}};

// For a test that has chosen a version: the engine that is ranked first then.
const Engine& engine_with_errata(Direction direction, const Faults& faults) {
  const size_t version = faults.cudnn_version;
  if (direction == Direction::kForward && faults.architecture < 100)
    return kEngine5[faults.architecture == 86 && version >= 92301 && version < 92500 ? 1 : 0];
  return (direction == Direction::kForward
              ? kEngine58
              : kEngine63)[faults.architecture == 120 && version >= 92300 ? 1 : 0];
}

// Each operation has its own names for the same attributes.
struct OperationNames {
  Direction direction;
  std::array<cudnnBackendAttributeName_t, 3> tensors;
  cudnnBackendAttributeName_t convolution;
  cudnnBackendAttributeName_t alpha;
  cudnnBackendAttributeName_t beta;
};

OperationNames names_of(cudnnBackendDescriptorType_t operation) {
  switch (operation) {
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR:
      return {Direction::kForward,
              {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
               CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y},
              CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
              CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
              CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA};
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR:
      return {Direction::kBackwardData,
              {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY},
              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA};
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR:
      return {Direction::kBackwardFilter,
              {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY},
              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA};
    default:
      refuse(kUnsupported, "the operation is not a convolution");
  }
}

Element element_of(cudnnDataType_t type) {
  if (type == CUDNN_DATA_HALF) return Element::kHalf;
  if (type == CUDNN_DATA_BFLOAT16) return Element::kBfloat16;
  require(type == CUDNN_DATA_FLOAT, kUnsupported, "a tensor is not fp16, bf16 or fp32");
  return Element::kFloat;
}

template <size_t N>
std::array<int64_t, N> read_array(const Descriptor& descriptor, cudnnBackendAttributeName_t name) {
  const auto values = descriptor.values<int64_t>(name);
  require(values.size() == N, kUnsupported, "the convolution is not two-dimensional");
  std::array<int64_t, N> result{};
  std::ranges::copy(values, result.begin());
  return result;
}

ConvolutionProblem::Tensor read_tensor(const Descriptor& tensor) {
  const Layout layout{element_of(tensor.value<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE)),
                      read_array<4>(tensor, CUDNN_ATTR_TENSOR_DIMENSIONS),
                      read_array<4>(tensor, CUDNN_ATTR_TENSOR_STRIDES)};
  require(layout.count() <= std::numeric_limits<int32_t>::max(), kUnsupported,
          "a tensor has 2^31 elements or more");
  return {tensor.value<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID),
          tensor.value<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT), layout};
}

double read_scale(const Descriptor& operation, cudnnBackendAttributeName_t name, double fallback) {
  if (!operation.has(name)) return fallback;
  if (operation.attribute(name).type == CUDNN_TYPE_DOUBLE) return operation.value<double>(name);
  return operation.value<float>(name);
}

ConvolutionProblem read_problem(const Descriptor& graph) {
  require(graph.attribute(CUDNN_ATTR_OPERATIONGRAPH_OPS).descriptors.size() == 1, kUnsupported,
          "the graph has several operations");
  const Descriptor& operation = graph.child(CUDNN_ATTR_OPERATIONGRAPH_OPS);
  const OperationNames names = names_of(operation.type);
  const Descriptor& convolution = operation.child(names.convolution);
  const auto x = read_tensor(operation.child(names.tensors[0]));
  const auto w = read_tensor(operation.child(names.tensors[1]));
  const auto y = read_tensor(operation.child(names.tensors[2]));
  require(x.layout.element == w.layout.element && x.layout.element == y.layout.element, kUnsupported,
          "the tensors differ in type");
  require(x.uid != w.uid && x.uid != y.uid && w.uid != y.uid, kUnsupported, "two tensors share a unique id");
  require(convolution.value<cudnnDataType_t>(CUDNN_ATTR_CONVOLUTION_COMP_TYPE) == CUDNN_DATA_FLOAT,
          kUnsupported, "the compute type is not FLOAT");
  require(
      convolution.value<cudnnConvolutionMode_t>(CUDNN_ATTR_CONVOLUTION_CONV_MODE) == CUDNN_CROSS_CORRELATION,
      kUnsupported, "the mode is not CROSS_CORRELATION");
  const ConvolutionProblem problem{
      .direction = names.direction,
      .shape = {.x = x.layout.sizes,
                .w = w.layout.sizes,
                .y = y.layout.sizes,
                .stride = read_array<2>(convolution, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES),
                .padding = read_array<2>(convolution, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS),
                .dilation = read_array<2>(convolution, CUDNN_ATTR_CONVOLUTION_DILATIONS)},
      .tensors = {x, w, y},
      .alpha = read_scale(operation, names.alpha, 1),
      .beta = read_scale(operation, names.beta, 0),
      .extra_workspace = state().faults.extra_convolution_workspace};
  const ConvolutionShape& shape = problem.shape;
  require(shape.x[0] == shape.y[0] && shape.w[0] == shape.y[1] && shape.x[1] % shape.w[1] == 0 &&
              shape.w[0] % (shape.x[1] / shape.w[1]) == 0,
          kUnsupported, "the batch sizes or the channels do not match");
  require(!problem.tensors[problem.output_index()].layout.may_overlap(), kUnsupported,
          "the output's elements overlap");
  return problem;
}

// Like sums taken in a changing order, it moves the last bit and leaves exact results alone.
double round_unpredictably(double value) {
  const auto nearest = static_cast<float>(value);
  if (!std::isfinite(nearest) || nearest == value || random_engine()() % 2 == 0) return value;
  return std::nextafter(nearest, value > nearest ? HUGE_VALF : -HUGE_VALF);
}

void execute(const ConvolutionProblem& problem, const Engine& engine, const std::vector<Operand>& operands) {
  const size_t output = problem.output_index();
  const bool is_float = problem.tensors[output].layout.element == Element::kFloat;
  std::array<std::vector<double>, 3> values;
  for (size_t i = 0; i < values.size(); ++i) {
    if (i == output) continue;
    values[i] = operands[i].read();
    if (is_float && engine.down_converts) std::ranges::transform(values[i], values[i].begin(), round_to_half);
    if (is_float && engine.tensor_core) std::ranges::transform(values[i], values[i].begin(), round_to_tf32);
  }
  std::vector<double>& result = values[output];
  result.resize(problem.tensors[output].layout.count());
  convolve(problem.direction, problem.shape, values[0], values[1], values[2]);
  for (double& value : result) value *= problem.alpha;
  if (problem.beta != 0) {
    std::ranges::transform(result, operands[output].read(), result.begin(),
                           [&](double value, double old) { return value + problem.beta * old; });
  }
  if (engine.nondeterministic) std::ranges::transform(result, result.begin(), round_unpredictably);
  if (engine.defective) result.back() = std::numeric_limits<double>::quiet_NaN();
  operands[output].write(result);
}

}  // namespace

std::vector<cudnnBackendNumericalNote_t> Engine::numerical_notes() const {
  // A harmless note comes first, so that a caller must look past it.
  std::vector notes{CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP};
  if (nondeterministic) notes.push_back(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);
  if (down_converts) notes.push_back(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS);
  if (tensor_core) notes.push_back(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
  return notes;
}

size_t ConvolutionProblem::output_index() const {
  if (direction == Direction::kForward) return 2;
  return direction == Direction::kBackwardData ? 0 : 1;
}

int64_t ConvolutionProblem::workspace_size() const {
  return 1024 + extra_workspace + tensors[1].layout.count() * static_cast<int64_t>(sizeof(float));
}

std::shared_ptr<const ConvolutionProblem> read_convolution_problem(const Descriptor& graph) {
  try {
    return std::make_shared<ConvolutionProblem>(read_problem(graph));
  } catch (const Refusal<cudnnStatus_t>& refusal) {
    print("no cuDNN engine, because " + refusal.reason);
    return nullptr;
  }
}

std::vector<const Engine*> engines_for(const ConvolutionProblem& problem, cudnnBackendHeurMode_t mode) {
  const bool fallback = mode == CUDNN_HEUR_MODE_FALLBACK;
  const Faults& faults = state().faults;
  if (faults.no_convolution_engine || (faults.no_convolution_heuristic && !fallback)) return {};
  std::vector engines{&kUnplannable};
  if (faults.cudnn_version != 0) engines.push_back(&engine_with_errata(problem.direction, faults));
  if (problem.direction != Direction::kForward) engines.push_back(&kNondeterministic);
  if (problem.tensors[0].layout.element == Element::kFloat) engines.push_back(&kDownConverting);
  if (!fallback) engines.push_back(&kTensorCore);
  engines.push_back(&kPlain);
  return engines;
}

std::function<void()> bind_convolution(const Descriptor& plan, const Descriptor& pack) {
  constexpr std::array kNames = {"the convolution's x", "the convolution's w", "the convolution's y"};
  const auto uids = pack.values<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const auto pointers = pack.values<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  require(uids.size() == kNames.size() && pointers.size() == kNames.size(), CUDNN_STATUS_BAD_PARAM,
          "the variant pack must have three unique ids and three pointers");
  std::vector<Operand> operands;
  for (const auto& tensor : plan.problem->tensors) {
    const char* name = kNames[operands.size()];
    const auto uid = std::ranges::find(uids, tensor.uid);
    require(uid != uids.end(), CUDNN_STATUS_BAD_PARAM, "the variant pack lacks unique id ", tensor.uid);
    const void* data = pointers[uid - uids.begin()];
    require(is_aligned(data, std::max<size_t>(tensor.alignment, size_of(tensor.layout.element))),
            CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER, name, " is at ", data,
            ", but its descriptor promised an alignment of ", tensor.alignment);
    operands.emplace_back(name, data, tensor.layout, plan.device, CUDNN_STATUS_BAD_PARAM);
  }

  Workspace workspace{.size = static_cast<size_t>(plan.problem->workspace_size())};
  if (pack.has(CUDNN_ATTR_VARIANT_PACK_WORKSPACE)) {
    workspace.data = pack.value<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
  }
  workspace.allocation = &require_device_memory(workspace.data, workspace.size, plan.device,
                                                CUDNN_STATUS_BAD_PARAM, "the workspace");
  require(is_aligned(workspace.data, kWorkspaceAlignment), CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER,
          "the workspace is not aligned to 16 bytes");

  return [problem = plan.problem, engine = plan.engines.front(), operands, workspace] {
    if (mode != Mode::kCompute) {
      const size_t bytes = operands[0].bytes() + operands[1].bytes() + operands[2].bytes();
      const bool of_weights = problem->direction == Direction::kBackwardFilter;
      return note_work({.name = of_weights ? kWeightGradientWork : "cudnnBackendExecute",
                        .bytes = static_cast<int64_t>(bytes)});
    }
    workspace.clobber();
    execute(*problem, *engine, operands);
  };
}

}  // namespace emulator
