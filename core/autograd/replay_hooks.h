#pragma once

// What a captured step assumes about leaves and loss scales. Each call goes before the state that it names is
// read or changed, and does nothing outside a capture.

#include <lockstep/core/autograd/leaf.h>

namespace lockstep::detail {

enum class LeafUse {
  Created,    ///< by the step itself, so that none of its state outlasts a call
  Trainable,  ///< `requires_grad` and `frozen`
  Gradient,
};

void hook_leaf(CapturedStep& step, Leaf& leaf, LeafUse use);
void hook_copy(CapturedStep& step, const Tensor& parameter);
void hook_scale(CapturedStep& step, LossScale& scale);

inline void note_leaf(Leaf& leaf, LeafUse use) {
  if (step_in_capture != nullptr) [[unlikely]]
    hook_leaf(*step_in_capture, leaf, use);
}

/// The 16-bit copy of a leaf.
inline void note_copy(const Tensor& parameter) {
  if (step_in_capture != nullptr) [[unlikely]]
    hook_copy(*step_in_capture, parameter);
}

inline void note_scale(LossScale& scale) {
  if (step_in_capture != nullptr) [[unlikely]]
    hook_scale(*step_in_capture, scale);
}

}  // namespace lockstep::detail
