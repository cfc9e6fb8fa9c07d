#include "support/device.h"

namespace lockstep::test {
namespace {

Device chosen;

}  // namespace

Device device() { return chosen; }
void set_device(Device device) { chosen = device; }

TensorOptions on_device(DType dtype) { return {.dtype = dtype, .device = chosen}; }

int64_t live_bytes() {
  synchronize(device());
  return memory_stats(device()).live_bytes;
}

}  // namespace lockstep::test
