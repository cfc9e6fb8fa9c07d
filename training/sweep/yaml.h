#pragma once

#include <optional>

#include <lockstep/data/text/text_file.h>
#include <lockstep/training/sweep/parameter.h>

namespace lockstep::detail {

/// A YAML or JSON value, with its aliases and merge keys expanded.
struct YamlNode {
  enum class Kind { Null, Scalar, List, Map };

  Kind kind = Kind::Null;
  int64_t line = 1;
  /// Its key, if it is in a map.
  std::string key = {};
  std::string text = {};
  bool quoted = false;
  std::vector<YamlNode> items = {};

  const YamlNode* find(std::string_view name) const;
  /// A scalar's value. Booleans are those of YAML 1.1, which `wandb` reads, and `1e-4` is a number.
  Setting value() const;
};

/// Refuses repeated keys, several documents, and too deep or too large an expansion.
YamlNode parse_yaml(const TextFile& file);

}  // namespace lockstep::detail
