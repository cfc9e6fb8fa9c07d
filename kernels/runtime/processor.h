#pragma once

namespace lockstep::kernels {

/// The x86-64 level, 1 to 4, that the CPU backend was compiled for.
extern const int kCompiledLevel;

/// Ends the process with a message if this processor is below that. It has to run before `main`: the linker
/// may have taken any inline function from the backend's objects, so no later code is safe.
void check_processor();

}  // namespace lockstep::kernels
