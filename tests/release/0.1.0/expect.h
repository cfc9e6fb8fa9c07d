// The checks of this folder's programs. One that fails prints its line, and the program goes on.
#pragma once

#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <source_location>
#include <sstream>
#include <string>
#include <vector>

#include "headers.h"

namespace held {

using Line = std::source_location;
inline int failures = 0;

inline void expect(bool holds, const std::string& found = "", const Line& line = Line::current()) {
  if (holds) return;
  ++failures;
  std::cerr << line.file_name() << ':' << line.line() << ": FAILED " << found << '\n';
}

template <class T>
std::string printed(const T& value) {
  std::ostringstream out;
  out << value;
  return out.str();
}

inline bool is_near(double a, double b) { return a == b || std::abs(a - b) <= 1e-4 * (0.1 + std::abs(b)); }

/// Compares in row-major order.
inline void expect_values(const lockstep::Tensor& actual, const std::vector<double>& expected,
                          const Line& line = Line::current()) {
  const std::vector<double> values = actual.to_vector<double>();
  bool equal = values.size() == expected.size();
  for (size_t i = 0; equal && i < values.size(); ++i) equal = is_near(values[i], expected[i]);
  expect(equal, equal ? "" : printed(actual), line);
}

inline void expect_alike(const lockstep::Tensor& actual, const lockstep::Tensor& expected,
                         const Line& line = Line::current()) {
  expect(actual.shape() == expected.shape(), printed(actual.shape()), line);
  expect_values(actual, expected.to_vector<double>(), line);
}

template <class Exception = lockstep::Error, class Function>
void expect_refusal(const Function& function, const Line& line = Line::current()) {
  try {
    function();
  } catch (const Exception&) {
    return;
  }
  expect(false, "nothing was thrown", line);
}

/// The same options by position and by name, for a loop that checks both.
template <class Options>
std::vector<Options> both_ways(const Options& by_position, const Options& by_name) {
  return {by_position, by_name};
}

inline std::string contents_of(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  expect(file.is_open(), "cannot open " + path.string());
  return printed(file.rdbuf());
}

inline bool mentions(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

/// The exit status of a program that runs `checks`.
template <class Function>
int status_of(const Function& checks) {
  try {
    checks();
  } catch (const std::exception& error) {
    expect(false, error.what());
  }
  return failures == 0 ? 0 : 1;
}

}  // namespace held
