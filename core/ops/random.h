#pragma once

#include <lockstep/core/random.h>

namespace lockstep::detail {

/// What this thread's random ops draw from. For owners that, unlike guards, can end in any order.
std::shared_ptr<GeneratorImpl>& current_generator();
/// Another generator, which will draw what `generator` would.
std::shared_ptr<GeneratorImpl> duplicate(GeneratorImpl& generator);

/// Takes one draw from this thread's generator, for a kernel that makes its own random numbers from it.
/// The tensor holds a `kernels::RandomState`, and so gives the same numbers for as long as it is kept.
Tensor take_draw(const char* op, Device device);

}  // namespace lockstep::detail
