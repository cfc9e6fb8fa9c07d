// Predicates for EXPECT_TRUE that explain their failures.
#pragma once

#include <string>

#include <gtest/gtest.h>

#include "support/tensors.h"

namespace lockstep::test {

using Verdict = testing::AssertionResult;

/// The error allowed in a short computation: a few roundings for 16-bit types, some dozens for the
/// wider ones, whose sums round at every term, and none for integers.
double tolerance(DType dtype);

/// Each element is within `limit` times max(1, |expected|). NaN matches NaN. By default the limit
/// follows from the dtype of `actual`.
Verdict near(const Tensor& actual, const Values& expected, std::optional<double> limit = {});
/// The same, and the shapes are equal.
Verdict matches(const Tensor& actual, const Tensor& expected, std::optional<double> limit = {});
Verdict equals(const Tensor& actual, const Values& expected);
/// The same dtype, shape and values.
Verdict identical(const Tensor& actual, const Tensor& expected);
Verdict identical(const StateDict& actual, const StateDict& expected);
/// The L2 norm of the difference is at most `limit` times that of `expected`.
Verdict within(double limit, const Tensor& actual, const Tensor& expected);

/// `action` throws an `Error` whose message has all the `parts`. A part like "^matmul" must start it.
Verdict throws(const std::function<void()>& action, const std::vector<std::string>& parts = {});
/// The same, and the error is of that kind.
template <class Kind>
Verdict throws(const std::function<void()>& action, const std::vector<std::string>& parts) {
  try {
    action();
  } catch (const Kind& error) {
    return throws([&] { throw error; }, parts);
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

/// What `action` writes to standard error.
std::string stderr_of(const std::function<void()>& action);

}  // namespace lockstep::test
