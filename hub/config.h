#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <variant>
#include <vector>

namespace lockstep::detail {
struct JsonFile;
}

namespace lockstep::hub {

/// A file that holds one JSON object, such as a model's config.json. A key may be a path, as in
/// "rope_scaling/factor". An entry that is null, `[]` or `{}` counts as absent. One of the wrong type or out
/// of range is an error that names the file, the key and the value.
class Config {
 public:
  /// Where a list is asked for, a single value counts as a list of one.
  using Value = std::variant<bool, int64_t, double, std::string, std::vector<int64_t>, std::vector<double>,
                             std::vector<std::string>>;

  /// Without entries.
  Config();
  explicit Config(const std::filesystem::path& file);

  bool contains(const std::string& key) const;
  /// T is one of `Value`'s types.
  template <class T>
  T get(const std::string& key, const T& otherwise = {}) const {
    return std::get<T>(read(key, otherwise));
  }
  /// Both bounds are included.
  int64_t integer(const std::string& key, int64_t otherwise, int64_t least, int64_t most) const;
  double number(const std::string& key, double otherwise, double least, double most) const;
  /// One of `known`, and by default the first.
  std::string choice(const std::string& key, const std::vector<std::string>& known) const;

  /// For a setting of which you support one value. It may be absent.
  void expect(const std::string& key, const Value& value) const;
  /// Throws "FILE: KEY must be `wanted`, not VALUE".
  [[noreturn]] void refuse(const std::string& key, const std::string& wanted) const;

  void set(const std::string& key, const Value& value);
  void erase(const std::string& key);
  /// Replaces `file` only once it is complete. Entries that were never read are written too.
  void save(const std::filesystem::path& file) const;

 private:
  Value read(const std::string& key, Value otherwise) const;

  std::shared_ptr<const detail::JsonFile> file_;
};

}  // namespace lockstep::hub
