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

void record_leaf(Recording& recording, Leaf& leaf, LeafUse use);
void record_copy(Recording& recording, const Tensor& parameter);
void record_scale(Recording& recording, LossScale& scale);

inline void note_leaf(Leaf& leaf, LeafUse use) {
  if (current_recording != nullptr) [[unlikely]]
    record_leaf(*current_recording, leaf, use);
}

/// The 16-bit copy of a leaf.
inline void note_copy(const Tensor& parameter) {
  if (current_recording != nullptr) [[unlikely]]
    record_copy(*current_recording, parameter);
}

inline void note_scale(LossScale& scale) {
  if (current_recording != nullptr) [[unlikely]]
    record_scale(*current_recording, scale);
}

}  // namespace lockstep::detail
