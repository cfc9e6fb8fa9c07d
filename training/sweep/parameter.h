#pragma once

#include <lockstep/training/tracker.h>

namespace lockstep::detail {

using Setting = training::Config::mapped_type;

/// Nothing for a boolean or a string.
std::optional<double> as_number(const Setting& setting);
/// A number has at most `digits` significant digits, or if that is 0 as many as identify it.
std::string to_text(const Setting& setting, int digits = 0);

/// The values that one parameter of a sweep can take, and how likely they are.
struct SweepParameter {
  enum class Kind { Values, Integers, Uniform, Normal, Beta };
  /// What is done to a uniform or normal draw x.
  enum class Scale { Linear, Exp, InverseExp };

  std::string name = {};
  Kind kind = Kind::Values;
  /// Packed, as structured.h describes.
  std::vector<Setting> values = {};
  /// Empty if all values are equally likely.
  std::vector<double> probabilities = {};
  /// The ends of the integers or of a uniform draw; the mean and the deviation of a normal one; the
  /// shapes a and b of a beta one.
  double first = 0;
  double second = 0;
  Scale scale = Scale::Linear;
  /// Results are rounded to a multiple of it, and are integers if it is one.
  std::optional<Setting> q = {};

  /// The inverse of the distribution function, for 0 < u < 1.
  Setting quantile(double u) const;
  /// Whether values have an order, so that near ones may give like results.
  bool ordered() const;
  /// Where a value lies between 0 and 1. For all but a list of values, this is the inverse of `quantile`.
  double position(const Setting& value) const;

  /// How many values a grid takes, or 0 if the parameter cannot be in a grid.
  int64_t grid_size() const;
  Setting grid_value(int64_t index) const;

  /// Differs between any two parameters that draw differently.
  std::string describe() const;
};

}  // namespace lockstep::detail
