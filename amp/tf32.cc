#include <lockstep/amp/tf32.h>
#include <lockstep/core/tensor/modes.h>

namespace lockstep::amp {

AllowTF32::AllowTF32(bool allowed) : previous_(std::exchange(detail::thread_modes.tf32, allowed)) {}
AllowTF32::~AllowTF32() { detail::thread_modes.tf32 = previous_; }

}  // namespace lockstep::amp
