#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numbers>
#include <numeric>

#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/sweep/beta.h>
#include <lockstep/training/sweep/parameter.h>
#include <lockstep/training/sweep/structured.h>

namespace lockstep::detail {
namespace {

double normal_cdf(double z) { return std::erfc(-z / std::numbers::sqrt2) / 2; }

double normal_quantile(double u) {
  double low = -9;
  double high = 9;
  for (int i = 0; i < 56; ++i) {
    const double middle = (low + high) / 2;
    (normal_cdf(middle) < u ? low : high) = middle;
  }
  return (low + high) / 2;
}

/// Makes 3 * 0.1 come out as 0.3.
double tidied(double value) {
  const std::string text = to_text(value, 15);
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value + 0.0;
}

bool is_integer(const Setting& setting) { return std::holds_alternative<int64_t>(setting); }

}  // namespace

std::optional<double> as_number(const Setting& setting) {
  if (is_integer(setting)) return static_cast<double>(std::get<int64_t>(setting));
  if (const auto* real = std::get_if<double>(&setting)) return *real;
  return {};
}

std::string to_text(const Setting& setting, int digits) {
  if (const auto* text = std::get_if<std::string>(&setting)) return structure_of(setting).value_or(*text);
  if (const auto* flag = std::get_if<bool>(&setting)) return *flag ? "true" : "false";
  if (is_integer(setting)) return std::to_string(std::get<int64_t>(setting));
  std::array<char, 32> text = {};
  const double real = std::get<double>(setting);
  char* end = digits > 0
                  ? std::to_chars(text.begin(), text.end(), real, std::chars_format::general, digits).ptr
                  : std::to_chars(text.begin(), text.end(), real).ptr;
  return {text.data(), end};
}

Setting SweepParameter::quantile(double u) const {
  if (kind == Kind::Values) {
    if (probabilities.empty())
      return values[std::min(static_cast<size_t>(u * static_cast<double>(values.size())), values.size() - 1)];
    const double wanted = u * std::accumulate(probabilities.begin(), probabilities.end(), 0.0);
    size_t index = 0;
    for (double sum = probabilities[0]; sum < wanted && index + 1 < values.size();)
      sum += probabilities[++index];
    return values[index];
  }
  if (kind == Kind::Integers)
    return static_cast<int64_t>(std::min(first + std::floor(u * (second - first + 1)), second));
  if (scale == Scale::InverseExp) u = 1 - u;
  double x = kind == Kind::Uniform ? std::lerp(first, second, u)
             : kind == Kind::Beta  ? beta_quantile(u, first, second)
                                   : first + second * normal_quantile(u);
  if (scale != Scale::Linear) x = std::exp(scale == Scale::Exp ? x : -x);
  if (!q) return x;
  // Halves go to the even multiple, as in NumPy.
  x = std::nearbyint(x / *as_number(*q)) * *as_number(*q);
  if (is_integer(*q)) return static_cast<int64_t>(x);
  return tidied(x);
}

bool SweepParameter::ordered() const {
  return std::ranges::all_of(values, [](const Setting& value) { return as_number(value).has_value(); });
}

double SweepParameter::position(const Setting& value) const {
  const double number = as_number(value).value_or(0);
  if (kind == Kind::Values) {
    const auto is_less = [&](const Setting& other) { return as_number(other) < number; };
    const auto index = ordered() ? std::ranges::count_if(values, is_less)
                                 : std::ranges::find(values, value) - values.begin();
    return (static_cast<double>(index) + 0.5) / static_cast<double>(values.size());
  }
  if (kind == Kind::Integers) return (number - first + 0.5) / (second - first + 1);
  if (kind == Kind::Beta) return beta_cdf(number, first, second);
  // Rounding can give 0, whose logarithm is as good as any very low one.
  double x = scale == Scale::Linear ? number : std::log(std::max(number, 1e-308));
  if (scale == Scale::InverseExp) x = -x;
  const double width = kind == Kind::Uniform ? second - first : second;
  if (width == 0) return 0.5;
  const double u =
      kind == Kind::Uniform ? std::clamp((x - first) / width, 0.0, 1.0) : normal_cdf((x - first) / width);
  return scale == Scale::InverseExp ? 1 - u : u;
}

int64_t SweepParameter::grid_size() const {
  if (kind == Kind::Values) return probabilities.empty() ? std::ssize(values) : 0;
  if (kind == Kind::Integers) return static_cast<int64_t>(second - first) + 1;
  if (kind != Kind::Uniform || scale != Scale::Linear || !q) return 0;
  // W&B steps from min up to, but not including, max.
  return static_cast<int64_t>(std::clamp(std::ceil(tidied((second - first) / *as_number(*q))), 1.0, 1e18));
}

Setting SweepParameter::grid_value(int64_t index) const {
  if (kind == Kind::Values) return values[index];
  if (kind == Kind::Integers) return static_cast<int64_t>(first) + index;
  const double step = *as_number(*q);
  const double x = first + static_cast<double>(index) * step;
  if (is_integer(*q) && first == std::floor(first)) return static_cast<int64_t>(x);
  return std::abs(x) < 1e-12 * step ? 0.0 : tidied(x);
}

std::string SweepParameter::describe() const {
  std::string text;
  if (kind == Kind::Values) {
    for (size_t i = 0; i < values.size(); ++i) {
      const char* quote =
          std::holds_alternative<std::string>(values[i]) && !structure_of(values[i]) ? "'" : "";
      text += concat(i > 0 ? ", " : "", quote, to_text(values[i]), quote);
      if (!probabilities.empty()) text += " at " + to_text(probabilities[i]);
    }
    return "[" + text + "]";
  }
  const char* draw = kind == Kind::Integers  ? "integers"
                     : kind == Kind::Uniform ? "uniform"
                     : kind == Kind::Beta    ? "beta"
                                             : "normal";
  text = concat(draw, "(", to_text(first, 12), ", ", to_text(second, 12), ")");
  if (scale != Scale::Linear) text = concat(scale == Scale::Exp ? "exp(" : "exp(-", text, ")");
  return q ? text + " in steps of " + to_text(*q) : text;
}

}  // namespace lockstep::detail
