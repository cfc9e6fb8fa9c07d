#pragma once

#include <filesystem>

#include <nlohmann/json.hpp>

#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {

using Json = nlohmann::json;

/// All of a regular file, or an error if it has more than `limit_mib` MiB.
std::string read_whole_file(const std::filesystem::path& path, int64_t limit_mib);
/// Refuses anything but a folder, with the way to get one.
void check_model_folder(const std::filesystem::path& folder);
/// Creates it, with its parents, unless it exists.
void create_model_folder(const std::filesystem::path& folder);

/// `name` starts the errors. The text may be nested 32 levels deep.
Json parse_json(const std::string& name, std::string_view text);
/// As JSON in ASCII, cut short if it is long: for messages.
std::string shown(const Json& value);
/// The member `key`, or null if there is none or `object` is no object.
/// The key is a view, or g++ 13 and later would warn that the result may refer to a temporary string.
const Json& member(const Json& object, std::string_view key);

/// The member `key`, or `otherwise` if that is null or absent.
template <class T>
T member_or(const Json& object, const std::string& key, T otherwise) {
  const Json& value = member(object, key);
  return value.is_null() ? otherwise : value.get<T>();
}

/// A file that holds one JSON object.
struct JsonFile {
  JsonFile() = default;
  explicit JsonFile(const std::filesystem::path& path, int64_t limit_mib = 4);

  std::string name = "the configuration";
  Json root = Json::object();
};

}  // namespace lockstep::detail
