#include <algorithm>

#include <lockstep/core/io/atomic_file.h>
#include <lockstep/hub/config.h>
#include <lockstep/hub/folder/json_file.h>

namespace lockstep::hub {

using detail::concat;
using detail::Json;
using detail::JsonFile;

namespace {

const Json& entry_at(const Json& root, const std::string& key) {
  const size_t slash = key.find('/');
  const Json& first = detail::member(root, key.substr(0, slash));
  return slash == key.npos ? first : entry_at(first, key.substr(slash + 1));
}

Json as_json(const Config::Value& value) {
  return std::visit([](const auto& held) { return Json(held); }, value);
}

// Each converts `json` into `value` and returns null, or else returns what it should have been.

const char* convert(const Json& json, bool& value) {
  if (!json.is_boolean()) return "true or false";
  json.get_to(value);
  return nullptr;
}

const char* convert(const Json& json, int64_t& value) {
  if (!json.is_number_integer() || json.get<double>() >= 0x1p63) return "a whole number";
  json.get_to(value);
  return nullptr;
}

const char* convert(const Json& json, double& value) {
  if (!json.is_number()) return "a number";
  json.get_to(value);
  return nullptr;
}

const char* convert(const Json& json, std::string& value) {
  if (!json.is_string()) return "text";
  json.get_to(value);
  return nullptr;
}

template <class T>
const char* convert(const Json& json, std::vector<T>& values) {
  values.clear();
  if (!json.is_array()) return convert(json, values.emplace_back());
  for (const Json& item : json) {
    if (const char* wanted = convert(item, values.emplace_back())) return wanted;
  }
  return nullptr;
}

}  // namespace

Config::Config() : file_(std::make_shared<JsonFile>()) {}

Config::Config(const std::filesystem::path& file) {
  if (file.has_parent_path()) detail::check_model_folder(file.parent_path());
  file_ = std::make_shared<JsonFile>(file);
}

bool Config::contains(const std::string& key) const { return !entry_at(file_->root, key).empty(); }

Config::Value Config::read(const std::string& key, Value otherwise) const {
  if (!contains(key)) return otherwise;
  const char* wanted =
      std::visit([&](auto& value) { return convert(entry_at(file_->root, key), value); }, otherwise);
  if (wanted != nullptr) refuse(key, wanted);
  return otherwise;
}

int64_t Config::integer(const std::string& key, int64_t otherwise, int64_t least, int64_t most) const {
  const int64_t value = get(key, otherwise);
  if (value < least || value > most) refuse(key, concat("a whole number from ", least, " to ", most));
  return value;
}

double Config::number(const std::string& key, double otherwise, double least, double most) const {
  const double value = get(key, otherwise);
  if (value < least || value > most) refuse(key, concat("a number from ", least, " to ", most));
  return value;
}

std::string Config::choice(const std::string& key, const std::vector<std::string>& known) const {
  if (known.empty()) detail::fail("Config::choice: there is nothing to choose ", key, " from");
  std::string value = get(key, known.front());
  if (std::ranges::find(known, value) != known.end()) return value;
  std::string listed;
  for (const std::string& name : known)
    listed += concat(listed.empty() ? "" : &name == &known.back() ? " or " : ", ", '"', name, '"');
  refuse(key, listed);
}

void Config::expect(const std::string& key, const Value& value) const {
  const Json& found = entry_at(file_->root, key);
  const Json wanted = as_json(value);
  if (!found.empty() && found != wanted && found != Json::array({wanted})) refuse(key, detail::shown(wanted));
}

void Config::refuse(const std::string& key, const std::string& wanted) const {
  const Json& found = entry_at(file_->root, key);
  if (found.is_null()) detail::fail(file_->name, " has no ", key, ", which must be ", wanted);
  detail::fail(file_->name, ": ", key, " must be ", wanted, ", not ", detail::shown(found));
}

void Config::set(const std::string& key, const Value& value) {
  Json patch;
  patch[Json::json_pointer("/" + key)] = as_json(value);
  auto changed = std::make_shared<JsonFile>(*file_);
  changed->root.merge_patch(patch);
  file_ = std::move(changed);
}

void Config::erase(const std::string& key) {
  if (entry_at(file_->root, key).is_null()) return;
  const Json::json_pointer place("/" + key);
  auto changed = std::make_shared<JsonFile>(*file_);
  changed->root[place.parent_pointer()].erase(place.back());
  file_ = std::move(changed);
}

void Config::save(const std::filesystem::path& file) const {
  std::string text;
  try {
    text = file_->root.dump(2) + '\n';
  } catch (const Json::type_error&) {
    detail::fail("Config::save: cannot write ", file.string(), ": a text in it is not valid UTF-8");
  }
  detail::write_atomically("Config::save", file, text);
}

}  // namespace lockstep::hub
