// Attention and its gradients in plain loops, rounded where cuDNN's kernels round.
#pragma once

#include <array>
#include <vector>

#include <lockstep/kernels/cuda/vendor/attention_graph.h>

#include "emulator/operand.h"

namespace emulator {

using lockstep::kernels::cuda::AttentionSpec;

/// Each of the spec's arrays, packed in row-major order.
using AttentionValues = std::array<std::vector<double>, AttentionSpec::kArrays>;

/// From q, k and v, gives `out` and the statistics. The weights are rounded to `element`.
void attend(const AttentionSpec& spec, Element element, AttentionValues& values);

/// From those five and `dout`, gives dq, dk and dv.
void attend_backward(const AttentionSpec& spec, Element element, AttentionValues& values);

}  // namespace emulator
