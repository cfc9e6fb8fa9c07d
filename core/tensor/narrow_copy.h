#pragma once

// A kernel that writes an f32 result can write it in 16 bits too, for a third of what a later cast would
// move. The copy hangs on the result's storage, and whoever is about to cast asks for it first.

#include <lockstep/core/tensor/tensor_impl.h>

namespace lockstep::detail {

/// Both are new and contiguous, and have been written.
void attach_narrow_copy(const Tensor& x, const Tensor& copy);

/// `x` in `dtype`, not recorded, if there is such a copy and it is current. Otherwise undefined.
Tensor narrow_copy_of(const Tensor& x, DType dtype);

}  // namespace lockstep::detail
