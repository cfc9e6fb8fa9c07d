#pragma once

// Lists, maps and null as the values of parameters. `Config`'s variant has no room for them, so a sweep
// keeps one as a marked string with its JSON, which is drawn and compared like any other category. Settings
// in that form are called packed: one entry for each parameter. A trial gets them unpacked:
//
//     widths: [64, 32]   becomes   widths = "[64,32]"
//     adam: {lr: 0.1}    becomes   adam = "{\"lr\":0.1}" and adam.lr = 0.1
//     clip: null         is left out

#include <lockstep/training/sweep/yaml.h>

namespace lockstep::detail {

/// Refuses a number that is not finite. `what` names the parameter.
Setting read_setting(const TextFile& file, const YamlNode& node, const std::string& what);

/// For valid JSON.
Setting setting_from_json(std::string_view json);
std::string to_json(const Setting& setting);
/// Nothing for a number, a string or a boolean.
std::optional<std::string> structure_of(const Setting& setting);

/// Throws if two settings get one name, or if a name inside a map is too long.
training::Config unpack(const training::Config& packed);

/// The unpacked form of each item. Nothing unless `setting` is the JSON of a list without null.
std::optional<std::vector<Setting>> items_of(const Setting& setting);

}  // namespace lockstep::detail
