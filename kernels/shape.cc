#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/kernels/shape.h>

namespace lockstep {

void Shape::refuse_growth() { detail::fail("Shape: a tensor has at most ", kMaxRank, " dimensions"); }

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int i = 0; i < shape.size(); ++i) out << (i == 0 ? "" : ", ") << shape[i];
  return out << ']';
}

}  // namespace lockstep
