#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/nn/module_list.h>

size_t lockstep::detail::list_position(int64_t index, size_t size) {
  const auto count = static_cast<int64_t>(size);
  if (index < -count || index >= count)
    fail("ModuleList: index ", index, " is out of range; there are ", count);
  return static_cast<size_t>(index < 0 ? index + count : index);
}
