#include <algorithm>
#include <vector>

#include <lockstep/kernels/calls/sort.h>
#include <lockstep/kernels/cpu/parallel.h>

namespace lockstep::kernels {

void Sort::on_cpu() const {
  cpu::parallel_for(lines, 16 * length, [this](int64_t begin, int64_t end) {
    std::vector<Key> keys(length);
    for (int64_t line = begin; line < end; ++line) {
      for (int64_t i = 0; i < length; ++i) keys[i] = key(line, i);
      // A heap of the best so far is quicker for a few, and slower for many.
      if (kept * 8 <= length) {
        std::partial_sort(keys.begin(), keys.begin() + kept, keys.end());
      } else {
        std::sort(keys.begin(), keys.end());
      }
      for (int64_t i = 0; i < kept; ++i) indices[line * kept + i] = keys[i].position;
    }
  });
}

}  // namespace lockstep::kernels
