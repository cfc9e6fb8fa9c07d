// The convolution engines that the emulator offers, and how they run an operation graph.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include <cudnn.h>

#include "emulator/convolution.h"
#include "emulator/cudnn_descriptor.h"
#include "emulator/operand.h"

namespace emulator {

/// Each note is true of the engine's results, so a caller that does not filter by them gets caught.
struct Engine {
  int64_t index;
  bool can_be_planned = true;
  bool nondeterministic = false;
  bool down_converts = false;
  bool tensor_core = false;
  bool defective = false;  ///< Gives a wrong result, and has no note for it.

  std::vector<cudnnBackendNumericalNote_t> numerical_notes() const;
};

struct ConvolutionProblem {
  struct Tensor {
    int64_t uid;
    int64_t alignment;
    Layout layout;
  };

  Direction direction;
  ConvolutionShape shape;
  std::array<Tensor, 3> tensors;  ///< x, w and y, or their gradients.
  double alpha;
  double beta;
  int64_t extra_workspace;

  size_t output_index() const;
  int64_t workspace_size() const;
};

/// Null, after printing why, if no engine here can run the finalised operation graph.
std::shared_ptr<const ConvolutionProblem> read_convolution_problem(const Descriptor& graph);

/// Best first, as the heuristic would rank them.
std::vector<const Engine*> engines_for(const ConvolutionProblem& problem, cudnnBackendHeurMode_t mode);

/// Checks the variant pack against a finalised plan, and returns the stream work.
std::function<void()> bind_convolution(const Descriptor& plan, const Descriptor& pack);

}  // namespace emulator
