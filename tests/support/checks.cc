#include "support/checks.h"

#include <algorithm>
#include <cmath>

namespace lockstep::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionSuccess;

Verdict same_shape(const Tensor& actual, const Tensor& expected) {
  if (!actual.defined() || !expected.defined()) return AssertionFailure() << "a tensor is undefined";
  if (actual.shape() == expected.shape()) return AssertionSuccess();
  return AssertionFailure() << "the shape is " << actual.shape() << ", not " << expected.shape();
}

bool is_close(double actual, double expected, double limit) {
  if (std::isnan(expected)) return std::isnan(actual);
  if (std::isinf(expected)) return actual == expected;
  return std::abs(actual - expected) <= limit * std::max(1.0, std::abs(expected));
}

}  // namespace

double tolerance(DType dtype) {
  switch (dtype) {
    case F64:
      return 1e-12;
    case F32:
      return 1e-5;
    case F16:
      return 4 * 0x1p-10;
    case BF16:
      return 4 * 0x1p-7;
    default:
      return 0;
  }
}

Verdict near(const Tensor& actual, const Values& expected, std::optional<double> limit) {
  if (!actual.defined()) return AssertionFailure() << "the tensor is undefined";
  const Values got = values(actual);
  if (got.size() != expected.size()) {
    return AssertionFailure() << "there are " << got.size() << " elements, not " << expected.size();
  }
  const double allowed = limit.value_or(tolerance(actual.dtype()));
  for (size_t i = 0; i < got.size(); ++i) {
    if (is_close(got[i], expected[i], allowed)) continue;
    return AssertionFailure() << "element " << i << " of " << actual.dtype() << actual.shape() << " is "
                              << got[i] << ", not " << expected[i] << " within " << allowed;
  }
  return AssertionSuccess();
}

Verdict matches(const Tensor& actual, const Tensor& expected, std::optional<double> limit) {
  if (Verdict verdict = same_shape(actual, expected); !verdict) return verdict;
  return near(actual, values(expected), limit);
}

Verdict equals(const Tensor& actual, const Values& expected) { return near(actual, expected, 0); }

Verdict identical(const Tensor& actual, const Tensor& expected) {
  if (Verdict verdict = matches(actual, expected, 0); !verdict) return verdict;
  if (actual.dtype() == expected.dtype()) return AssertionSuccess();
  return AssertionFailure() << "the dtype is " << actual.dtype() << ", not " << expected.dtype();
}

Verdict identical(const StateDict& actual, const StateDict& expected) {
  for (const auto& [name, value] : actual) {
    if (!expected.contains(name)) return AssertionFailure() << name << " is unexpected";
  }
  for (const auto& [name, value] : expected) {
    if (!actual.contains(name)) return AssertionFailure() << name << " is missing";
    if (Verdict verdict = identical(actual.at(name), value); !verdict) return verdict << ", in " << name;
  }
  return AssertionSuccess();
}

Verdict within(double limit, const Tensor& actual, const Tensor& expected) {
  if (Verdict verdict = same_shape(actual, expected); !verdict) return verdict;
  const Values got = values(actual);
  const Values wanted = values(expected);
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    error += (got[i] - wanted[i]) * (got[i] - wanted[i]);
    size += wanted[i] * wanted[i];
  }
  if (std::isfinite(size) && error <= limit * limit * size) return AssertionSuccess();
  return AssertionFailure() << "the relative error of " << actual.dtype() << actual.shape() << " is "
                            << std::sqrt(error / size) << ", above " << limit;
}

Verdict throws(const std::function<void()>& action, const std::vector<std::string>& parts) {
  try {
    action();
  } catch (const Error& error) {
    const std::string message = error.what();
    for (const std::string& part : parts) {
      const bool found = part.starts_with('^') ? message.starts_with(part.substr(1))
                                               : message.find(part) != std::string::npos;
      if (!found) return AssertionFailure() << "'" << part << "' is not in the message: " << message;
    }
    return AssertionSuccess();
  }
  return AssertionFailure() << "nothing was thrown";
}

std::string stderr_of(const std::function<void()>& action) {
  testing::internal::CaptureStderr();
  EXPECT_NO_THROW(action());
  return testing::internal::GetCapturedStderr();
}

}  // namespace lockstep::test
