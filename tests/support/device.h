#pragma once

#include <lockstep/core/creation.h>
#include <lockstep/kernels/runtime/environment.h>

namespace lockstep::test {

/// The device under test.
Device device();
void set_device(Device device);

/// Options that create a tensor there.
TensorOptions on_device(DType dtype = DType::F32);

/// The bytes of its tensors, once it is idle.
int64_t live_bytes();

using detail::is_switched_on;

}  // namespace lockstep::test
