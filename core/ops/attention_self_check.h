#pragma once

// Runs a call on made-up arrays of the same sizes and strides, and compares its first and last heads with
// attention_blocks.h in f32. Every other query has all its scores lowered by 100. That changes no weight, but
// overflows in a kernel that lets a padded key with a score of 0 into its softmax, as some of cuDNN's have.
//
// The caller's generators, checkpoint, profiler and pending bad index see nothing of it.

#include <lockstep/kernels/calls/fused_attention.h>

namespace lockstep::detail {

/// For a call in 16 bits without addends, mask or dropout. It waits for the device, overwrites the call's
/// results, and throws what the call throws.
bool passes_self_check(const char* op, Device device, const kernels::FusedAttention& call);
bool passes_self_check(const char* op, Device device, const kernels::FusedAttentionGrad& call);

}  // namespace lockstep::detail
