#include <lockstep/core/tensor/checks.h>
#include <lockstep/nn/stateless.h>

namespace lockstep::nn {

Dropout::Dropout(double p) : p_(p) { detail::check_probability("Dropout", "p", p); }

}  // namespace lockstep::nn
