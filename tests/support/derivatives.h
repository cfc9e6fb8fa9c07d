// Checks that make an op's test one line.
#pragma once

#include "support/checks.h"

namespace lockstep::test {

/// A function of one to three tensors, with f64 arguments to try it on.
struct Call {
  Call(const std::function<Tensor(In)>& op, In x);
  Call(const std::function<Tensor(In, In)>& op, In a, In b);
  Call(const std::function<Tensor(In, In, In)>& op, In a, In b, In c);

  std::function<Tensor(const Tensors&)> function;
  Tensors inputs;
};

/// First and second derivatives match finite differences along random directions, and the first are
/// the same with and without `create_graph`. Strided, column-major and channels-last inputs change nothing,
/// nor do mixtures of formats.
Verdict differentiates(const Call& call);

/// In f32, f16 and bf16, contiguous, strided, misaligned and channels-last, the value and the first
/// derivatives are those of f64 up to rounding. Other tests establish that the f64 results are right.
Verdict works_in_every_precision(const Call& call);

/// Both of the above.
Verdict behaves(const Call& call);

}  // namespace lockstep::test
