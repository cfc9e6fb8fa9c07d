#include <cmath>

#include <nlohmann/json.hpp>

#include <lockstep/training/sweep/structured.h>

namespace lockstep::detail {
namespace {

/// Its maps are sorted by key, so equal values have equal text.
using SortedJson = nlohmann::json;

/// No UTF-8 has this byte, so no string of a configuration starts with it.
constexpr char kStructureMark = '\xFF';
constexpr size_t kMaxUnpackedName = 256;
/// Bounds the recursion on a user's string. No list of a configuration is this deep, since `parse_yaml`
/// stops at 32 levels.
constexpr int kMaxListDepth = 40;

std::string text_of(const SortedJson& json) {
  return json.dump(-1, ' ', false, SortedJson::error_handler_t::replace);
}

SortedJson json_of(const Setting& setting) {
  if (const std::optional<std::string> text = structure_of(setting)) return SortedJson::parse(*text);
  return std::visit([](const auto& held) { return SortedJson(held); }, setting);
}

/// A list, a map or null becomes `mark` and its JSON.
Setting setting_of(const SortedJson& json, const std::string& mark) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number()) return json.get<double>();
  return json.is_string() ? json.get<std::string>() : mark + text_of(json);
}

SortedJson json_of(const TextFile& file, const YamlNode& node, const std::string& what) {
  if (node.kind == YamlNode::Kind::Null) return nullptr;
  if (node.kind == YamlNode::Kind::Scalar) {
    const Setting value = node.value();
    if (!std::isfinite(as_number(value).value_or(0)))
      file.refuse_line(node.line, "a value of ", what, " is ", excerpt(node.text), ", which is not finite");
    return std::visit([](const auto& held) { return SortedJson(held); }, value);
  }
  SortedJson json = node.kind == YamlNode::Kind::List ? SortedJson::array() : SortedJson::object();
  for (const YamlNode& item : node.items)
    (json.is_array() ? json[json.size()] : json[item.key]) = json_of(file, item, what);
  return json;
}

void add_unpacked(const std::string& name, const SortedJson& json, training::Config& config) {
  if (json.is_null()) return;
  if (!config.emplace(name, setting_of(json, "")).second) fail("two settings are called ", excerpt(name));
  if (!json.is_object()) return;
  for (auto item = json.begin(); item != json.end(); ++item) {
    const std::string inner = concat(name, '.', item.key());
    if (inner.size() > kMaxUnpackedName)
      fail("the name ", excerpt(inner), " is longer than ", kMaxUnpackedName, " bytes");
    add_unpacked(inner, item.value(), config);
  }
}

}  // namespace

Setting read_setting(const TextFile& file, const YamlNode& node, const std::string& what) {
  return setting_of(json_of(file, node, what), {kStructureMark});
}

Setting setting_from_json(std::string_view json) {
  return setting_of(SortedJson::parse(json), {kStructureMark});
}

std::string to_json(const Setting& setting) { return text_of(json_of(setting)); }

std::optional<std::string> structure_of(const Setting& setting) {
  const auto* text = std::get_if<std::string>(&setting);
  if (text == nullptr || !text->starts_with(kStructureMark)) return {};
  return text->substr(1);
}

training::Config unpack(const training::Config& packed) {
  training::Config config;
  for (const auto& [name, value] : packed) add_unpacked(name, json_of(value), config);
  return config;
}

std::optional<std::vector<Setting>> items_of(const Setting& setting) {
  const auto* text = std::get_if<std::string>(&setting);
  if (text == nullptr) return {};
  bool too_deep = false;
  const auto screen = [&](int depth, SortedJson::parse_event_t, SortedJson&) {
    return !(too_deep |= depth > kMaxListDepth);
  };
  const SortedJson list = SortedJson::parse(*text, screen, false);
  if (too_deep || !list.is_array()) return {};
  std::vector<Setting> items;
  for (const SortedJson& item : list) {
    if (item.is_null()) return {};
    items.push_back(setting_of(item, ""));
  }
  return items;
}

}  // namespace lockstep::detail
