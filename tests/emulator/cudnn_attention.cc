// The stand-in for cudnn-frontend's attention. The frontend lowers attention to dozens of cuDNN's operations,
// which cudnn.cc could not run, so this replaces the library's `attention_graph` instead.
#include <algorithm>
#include <limits>

#include "emulator/attention.h"
#include "emulator/counting.h"
#include "emulator/cudnn_library.h"
#include "emulator/state.h"
#include "emulator/streams.h"

namespace lockstep::kernels::cuda {
// Only the programs that ask the real cuDNN link it.
// NOLINTNEXTLINE(readability-redundant-declaration)
[[gnu::weak]] std::unique_ptr<AttentionGraph> frontend_graph(const AttentionSpec& spec, int architecture);
}  // namespace lockstep::kernels::cuda

namespace emulator {
namespace {

using lockstep::kernels::cuda::AttentionGraph;
using lockstep::kernels::cuda::AttentionPointers;
using lockstep::kernels::cuda::Outcome;
using enum AttentionSpec::Array;

constexpr cudnnStatus_t kMisuse = CUDNN_STATUS_BAD_PARAM;

bool is_backward(const AttentionSpec& spec) { return spec.pass == AttentionSpec::Pass::Backward; }

// Runs `body` under the lock. A broken rule is printed.
template <class Body>
Outcome graph_step(Body body) {
  const std::lock_guard lock(state().mutex);
  try {
    if (has_fewer_free_bytes(current_device, state().faults.cudnn_needs_bytes))
      return {Outcome::kOutOfMemory};
    return body();
  } catch (const Refusal<cudnnStatus_t>& refusal) {
    if (refusal.status == kMisuse) print("cuDNN's attention: " + refusal.reason);
    return {Outcome::kDeclined, refusal.reason};
  }
}

class EmulatedAttention final : public AttentionGraph {
 public:
  EmulatedAttention(const AttentionSpec& spec, int architecture) : spec_(spec), architecture_(architecture) {}

  Outcome find_engines(cudnnHandle_t /*handle*/, int64_t max_workspace) override {
    return graph_step([&] {
      const AttentionSpec& p = spec_;
      for (int array = 0; array < p.arrays(); ++array) check_layout(array);
      require(p.heads % p.kv_heads == 0, kMisuse, "the heads of k do not divide those of q");
      require(p.mask != AttentionSpec::Mask::CausalFromEnd || p.queries <= p.keys, kMisuse,
              "a mask that is aligned to the end needs at least as many keys as queries");
      require(!state().faults.no_attention_engine && architecture_ >= 80, CUDNN_STATUS_NOT_SUPPORTED,
              "no engine");
      const int64_t widest = is_backward(p) && architecture_ != 90 ? 128 : 256;
      require(std::max(p.width, p.value_width) <= widest, CUDNN_STATUS_NOT_SUPPORTED, "a head is wider than ",
              widest);
      require(workspace() <= max_workspace, CUDNN_STATUS_NOT_SUPPORTED, "the workspace would be too large");
      return Outcome();
    });
  }

  Outcome compile() override {
    return graph_step([&] {
      device_ = current_device;
      ++state().counters.attention_graphs;
      return Outcome();
    });
  }

  // What cuDNN 9.19 and its frontend ask for on an H100.
  int64_t workspace() const override {
    constexpr int64_t kOwnBytes = 256;
    const AttentionSpec& p = spec_;
    if (!is_backward(p)) return kOwnBytes;
    const int64_t scores =
        architecture_ / 10 == 10 ? 0 : (p.queries + 63) / 64 * 64 * ((p.keys + 127) / 128 * 128);
    const int64_t ungrouped = p.kv_heads < p.heads ? p.keys * (p.width + p.value_width) : 0;
    return kOwnBytes + p.batch * p.heads * (2 * scores + 2 * ungrouped + 4 * p.queries);
  }

  Outcome run(cudnnHandle_t handle, const AttentionPointers& arrays, void* scratch) override {
    cudaStream_t queue = nullptr;
    if (cudnnGetStream(handle, &queue) != CUDNN_STATUS_SUCCESS) return {Outcome::kDeclined, "a bad handle"};
    return graph_step([&] {
      Stream& stream = require_current_stream(queue, kMisuse);
      require(device_ == current_device, kMisuse, "the graph was not compiled for this device");
      auto work = bind(arrays, scratch);
      if (state().faults.declined_attentions > 0) {
        --state().faults.declined_attentions;
        refuse(CUDNN_STATUS_NOT_SUPPORTED, "declined when it ran");
      }
      enqueue(stream, std::move(work));
      ++state().counters.attentions;
      return Outcome();
    });
  }

 private:
  static constexpr std::array kNames = {"attention's q",   "attention's k",          "attention's v",
                                        "attention's out", "attention's statistics", "attention's dout",
                                        "attention's dq",  "attention's dk",         "attention's dv"};

  Layout layout_of(int array) const {
    const Element narrow = spec_.dtype == CUDNN_DATA_HALF ? Element::kHalf : Element::kBfloat16;
    return {array == kStatistics ? Element::kFloat : narrow, spec_.sizes(array), spec_.strides[array]};
  }

  bool is_written(int array) const { return array >= (is_backward(spec_) ? kDq : kOut); }

  void check_layout(int array) const {
    const Layout layout = layout_of(array);
    const auto& [element, sizes, strides] = layout;
    if (array == kStatistics) {
      // Some of cuDNN's kernels ignore these strides.
      return require(strides == AttentionSpec::Sizes{sizes[1] * sizes[2], sizes[2], 1, 1}, kMisuse,
                     "the statistics are not contiguous");
    }
    const auto is_whole_packs = [](int64_t n) { return n > 0 && n % 8 == 0; };
    require(
        strides[3] == 1 && is_whole_packs(sizes[3]) && std::all_of(&strides[0], &strides[3], is_whole_packs),
        kMisuse, "the rows of ", kNames[array], " are not dense multiples of 16 bytes");
    require(!is_written(array) || !layout.may_overlap(), kMisuse, kNames[array], " overlaps itself");
  }

  // The defects that NVIDIA has confirmed, both of the backward where scores are very negative.
  AttentionDefect defect() const {
    const AttentionSpec& p = spec_;
    const bool sees_padding =
        p.keys % 128 == 64 && (p.mask == AttentionSpec::Mask::None || p.queries > p.keys);
    if (architecture_ == 90 && (sees_padding || p.queries == 1)) return AttentionDefect::kNanFromLowScores;
    return state().faults.attention_defect;
  }

  std::function<void()> bind(const AttentionPointers& arrays, void* scratch) const {
    std::vector<Operand> operands;
    for (int array = 0; array < spec_.arrays(); ++array) {
      require(is_aligned(arrays[array], 16), kMisuse, kNames[array], " is not aligned to 16 bytes");
      operands.emplace_back(kNames[array], arrays[array], layout_of(array), device_, kMisuse);
    }
    require(is_aligned(scratch, 16), kMisuse, "the workspace is not aligned to 16 bytes");
    const auto size = static_cast<size_t>(workspace());
    const Workspace space{&require_device_memory(scratch, size, device_, kMisuse, "the workspace"), scratch,
                          size};
    return [graph = *this, operands, space, wrong = defect()] {
      if (mode != Mode::kCompute) return graph.list(operands);
      space.clobber();
      graph.compute(operands, wrong);
    };
  }

  void list(const std::vector<Operand>& operands) const {
    Work work{.name = is_backward(spec_) ? "cudnnBackendExecute (attention backward)"
                                         : "cudnnBackendExecute (attention)"};
    for (const Operand& operand : operands) work.bytes += static_cast<int64_t>(operand.bytes());
    note_work(std::move(work));
  }

  void compute(const std::vector<Operand>& operands, AttentionDefect wrong) const {
    AttentionValues values;
    for (int array = 0; !is_written(array); ++array) values[array] = operands[array].read();
    AttentionSpec computed = spec_;
    if (wrong == AttentionDefect::kIgnoresTheMask) computed.mask = AttentionSpec::Mask::None;
    (is_backward(spec_) ? attend_backward : attend)(computed, layout_of(kQ).element, values);
    if (wrong == AttentionDefect::kNanFromLowScores && is_backward(spec_)) {
      constexpr double kOverflowsF32 = 88.7;
      for (size_t i = 0; i < values[kDq].size(); ++i) {
        if (-values[kStatistics][i / spec_.width] > kOverflowsF32)
          values[kDq][i] = std::numeric_limits<double>::quiet_NaN();
      }
    }
    for (int array = 0; array < spec_.arrays(); ++array)
      if (is_written(array)) operands[array].write(values[array]);
  }

  AttentionSpec spec_;
  int architecture_;
  int device_ = -1;
};

// The real frontend and the real cuDNN find the engines. Compiling one takes a second and then needs a driver
// to load it, so that is left out, and a run is only counted.
class DescribedAttention final : public AttentionGraph {
 public:
  explicit DescribedAttention(std::unique_ptr<AttentionGraph> real) : real_(std::move(real)) {}

  Outcome find_engines(cudnnHandle_t handle, int64_t max_workspace) override {
    return real_->find_engines(handle, max_workspace);
  }
  Outcome compile() override { return {}; }
  int64_t workspace() const override { return 0; }
  Outcome run(cudnnHandle_t /*handle*/, const AttentionPointers& /*arrays*/, void* /*workspace*/) override {
    return graph_step([] {
      ++state().counters.attentions;
      return Outcome();
    });
  }

 private:
  std::unique_ptr<AttentionGraph> real_;
};

}  // namespace
}  // namespace emulator

namespace lockstep::kernels::cuda {

std::unique_ptr<AttentionGraph> attention_graph(const AttentionSpec& spec, int architecture) {
  if (emulator::plans_for_a_card()) {
    std::unique_ptr<AttentionGraph> real = frontend_graph(spec, architecture);
    return real ? std::make_unique<emulator::DescribedAttention>(std::move(real)) : nullptr;
  }
  const std::lock_guard lock(emulator::state().mutex);
  if (emulator::state().faults.no_cudnn_frontend) return nullptr;
  return std::make_unique<emulator::EmulatedAttention>(spec, architecture);
}

}  // namespace lockstep::kernels::cuda
