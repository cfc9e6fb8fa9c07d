#pragma once

#include <set>

#include <nlohmann/json.hpp>

#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {

/// Finds what the JSON parser would let through: repeated keys, of which it keeps the last, and nesting
/// without limit.
class JsonScreen final : public nlohmann::json::json_sax_t {
 public:
  /// Completes "the text ...".
  const std::string& problem() const { return problem_; }

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool start_object(size_t) override { return enter(); }
  bool start_array(size_t) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(string_t& name) override {
    return keys_.back().insert(name).second || stop("has the key '" + name + "' twice");
  }
  bool parse_error(size_t position, const std::string&, const nlohmann::json::exception&) override {
    return stop(concat("is not valid JSON at byte ", position));
  }

 private:
  static constexpr size_t kMaxDepth = 16;

  bool enter() {
    keys_.emplace_back();
    return keys_.size() <= kMaxDepth || stop("is nested too deeply");
  }
  bool leave() {
    keys_.pop_back();
    return true;
  }
  bool stop(std::string problem) {
    problem_ = std::move(problem);
    return false;
  }

  std::vector<std::set<std::string>> keys_;
  std::string problem_;
};

}  // namespace lockstep::detail
