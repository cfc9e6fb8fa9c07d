#pragma once

#include <functional>
#include <memory>
#include <string>

namespace lockstep::detail {

/// What a tokenizer looks for in valid UTF-8: a plain text, or a regular expression, which PCRE2 runs.
class Pattern {
 public:
  static Pattern literal(const std::string& text);
  static Pattern regex(const std::string& expression);

  /// Returns whether to go on.
  using TakeSpan = std::function<bool(std::string_view span, bool is_match)>;
  /// Passes on all of `text`, in order: each match, and what lies between two. Only a match can be empty.
  /// Returns false if `take` did.
  bool for_each_span(std::string_view text, const TakeSpan& take) const;
  std::string replace(std::string_view text, std::string_view replacement) const;

 private:
  struct Compiled;

  std::string text_;
  std::shared_ptr<const Compiled> compiled_;  ///< null for a literal
};

}  // namespace lockstep::detail
