#pragma once

// The checks that `DetectAnomaly` turns on.

#include <lockstep/core/autograd/node.h>

namespace lockstep::detail {

/// The library's own arithmetic may meet NaN and infinity on purpose.
inline bool checks_ops() { return detecting_anomalies && !thread_modes.internal; }

void check_result(const char* op, const Tensor& result, std::span<const TensorOrScalar> inputs);
/// What the backward of `node` has computed for one of its inputs.
void check_gradient(const OpNode& node, int input, const Tensor& gradient);
/// All that has flowed into `node`, after it was summed and converted.
void check_incoming(const OpNode& node, const Tensor& gradient);

}  // namespace lockstep::detail
