#pragma once

#include <lockstep/core/autograd/node.h>

namespace lockstep::detail {

/// The gradient of an op that keeps its one input's elements in their order: a view, or autocast's cast.
/// `GradContext::deposit` reaches through an op that records exactly this function.
void pass_same_elements(GradContext& ctx);

}  // namespace lockstep::detail
