#include <lockstep/amp/autocast.h>
#include <lockstep/core/tensor/modes.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::amp {

Autocast::Autocast(DType dtype) : previous_(detail::thread_modes.autocast) {
  if (dtype != DType::F16 && dtype != DType::BF16 && dtype != DType::F32)
    detail::fail("Autocast: the dtype must be f16, bf16 or f32, got ", dtype);
  detail::thread_modes.autocast = dtype;
}

Autocast::~Autocast() { detail::thread_modes.autocast = previous_; }

}  // namespace lockstep::amp
