#pragma once

// Dispatches fused attention, which on a GPU is a vendor's. That may decline a call, and has given NaN that
// depends on the data. So each shape and layout has to pass attention_self_check.h before it is first used.

#include <lockstep/kernels/calls/fused_attention.h>

namespace lockstep::detail {

/// Returns false, with the results still to compute, if the device does not run the call. If a vendor was
/// offered it, that is noted as a fallback.
bool try_dispatch(const char* op, Device device, const kernels::FusedAttention& call);
bool try_dispatch(const char* op, Device device, const kernels::FusedAttentionGrad& call);

}  // namespace lockstep::detail
