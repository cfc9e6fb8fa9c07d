#include <algorithm>
#include <charconv>
#include <iostream>
#include <map>
#include <numeric>
#include <ranges>

#include <lockstep/core/creation.h>
#include <lockstep/core/ops/loading.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/optim/step/optimizer_impl.h>
#include <lockstep/optim/step/state_names.h>

namespace lockstep::detail {
namespace {

constexpr const char* kLoad = "load_state_dict";

struct Identity {
  std::string name = {};
  int64_t namesake = -1;            ///< -1 if the name is empty or its own
  int64_t group = -1;               ///< -1 if a state does not say
  std::optional<Shape> shape = {};  ///< a state shows it only through a moment
};

/// The positions that have each name.
std::map<std::string, std::vector<size_t>> positions_by_name(const std::vector<Identity>& parameters) {
  std::map<std::string, std::vector<size_t>> positions;
  for (size_t i = 0; i < parameters.size(); ++i) positions[parameters[i].name].push_back(i);
  return positions;
}

std::vector<Identity> identities_of(const OptimizerImpl& optimizer) {
  const std::span<Leaf* const> leaves = optimizer.leaves();
  std::vector<Identity> parameters(leaves.size());
  for (size_t i = 0; i < leaves.size(); ++i)
    parameters[i] = {.name = leaves[i]->name, .group = optimizer.group_of(i), .shape = leaves[i]->shape};
  for (auto& [name, positions] : positions_by_name(parameters)) {
    if (name.empty() || positions.size() == 1) continue;
    std::ranges::sort(positions, {}, [&](size_t i) { return leaves[i]->number; });
    for (int64_t k = 0; k < std::ssize(positions); ++k) parameters[positions[k]].namesake = k;
  }
  return parameters;
}

/// Takes the keys that describe the parameters out of `state`.
std::vector<Identity> take_identities(StateDict& state) {
  std::vector<Identity> parameters;
  for (size_t i = 0; state.contains(key_of(i, "step")); ++i) {
    const auto number = [&](const char* field) {
      const auto entry = state.extract(key_of(i, field));
      return entry ? load_integer(kLoad, entry.key(), entry.mapped()) : -1;
    };
    parameters.push_back({.namesake = number("namesake"), .group = number("group")});
    for (const char* moment : {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg"}) {
      if (const auto entry = state.find(key_of(i, moment)); entry != state.end() && entry->second.defined())
        parameters.back().shape = entry->second.shape();
    }
    if (const auto entry = state.extract(key_of(i, "name"))) {
      check_loadable(kLoad, entry.key(), entry.mapped(), entry.mapped().numel(), DType::U8);
      const std::vector<uint8_t> bytes = entry.mapped().to_vector<uint8_t>();
      parameters.back().name.assign(bytes.begin(), bytes.end());
    }
  }
  return parameters;
}

/// Without the modules that hold all of them, such as "module.".
std::vector<Identity> without_common_prefix(std::vector<Identity> parameters) {
  while (true) {
    const std::string prefix = parameters.front().name.substr(0, parameters.front().name.find('.') + 1);
    const auto has_it = [&](const Identity& each) { return each.name.starts_with(prefix); };
    if (prefix.empty() || !std::ranges::all_of(parameters, has_it)) return parameters;
    for (Identity& each : parameters) each.name.erase(0, prefix.size());
  }
}

/// Adds their shapes to the names, which tells apart the weights of two models.
std::vector<Identity> with_shapes_in_names(std::vector<Identity> parameters) {
  for (Identity& each : parameters) {
    if (!each.name.empty() && each.shape) each.name += concat(" of shape ", *each.shape);
  }
  return parameters;
}

/// For each saved parameter, its position now, if both sides have the same names.
std::optional<std::vector<size_t>> places_by_name(const std::vector<Identity>& saved,
                                                  const std::vector<Identity>& own) {
  const auto then = positions_by_name(saved);
  const auto now = positions_by_name(own);
  const auto same_count = [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.size() == b.second.size();
  };
  if (!std::ranges::equal(then, now, same_count)) return {};
  std::vector<size_t> places(saved.size());
  for (const auto& [name, positions] : then) {
    std::map<int64_t, int64_t> namesakes;  // then and now
    for (size_t k = 0; k < positions.size(); ++k) {
      const size_t place = places[positions[k]] = now.at(name)[k];
      if (saved[positions[k]].namesake >= 0) namesakes[saved[positions[k]].namesake] = own[place].namesake;
    }
    if (std::ranges::is_sorted(namesakes | std::views::values)) continue;
    fail(kLoad, ": several parameters are called ", name,
         ", and they are listed or were made in another order than ",
         "when the state was saved, so it is unclear which is which; restore that order, or erase the keys "
         "that ",
         "end in .namesake to match them as listed");
  }
  return places;
}

/// Positions can be trusted after a renaming, unless a parameter seems to have moved.
void refuse_moved_names(const std::vector<Identity>& saved, const std::vector<Identity>& own) {
  const auto now = positions_by_name(own);
  for (size_t i = 0; i < saved.size(); ++i) {
    const auto found = now.find(saved[i].name);
    if (saved[i].name.empty() || saved[i].name == own[i].name || found == now.end()) continue;
    const auto fits = [&](size_t place) { return !saved[i].shape || saved[i].shape == own[place].shape; };
    if (std::ranges::none_of(found->second, fits)) continue;
    fail(kLoad, ": parameter ", i, " is ", own[i].name, ", but was saved as ", saved[i].name,
         ", and not all names occur in both; give the optimizer the parameters that it had, or erase the "
         "keys ",
         "that end in .name to match them by position");
  }
}

/// For each saved parameter, its position now. There are as many of both, and at least one.
std::vector<size_t> find_places(const std::vector<Identity>& saved, const std::vector<Identity>& own) {
  const auto places_of = [](const std::vector<Identity>& then, const std::vector<Identity>& now) {
    auto places = places_by_name(with_shapes_in_names(then), with_shapes_in_names(now));
    return places ? places : places_by_name(then, now);
  };
  std::optional<std::vector<size_t>> places = places_of(saved, own);
  if (places) return *places;
  places = places_of(without_common_prefix(saved), without_common_prefix(own));
  const char* how = places ? "the ends of their names" : "position";
  if (!places) {
    refuse_moved_names(saved, own);
    places.emplace(saved.size());
    std::iota(places->begin(), places->end(), 0);
  }
  for (size_t i = saved.size(); i-- > 0;) {
    const std::string& name = own[(*places)[i]].name;
    if (saved[i].name == name || saved[i].name.empty() || name.empty()) continue;
    std::cerr << concat("lockstep: ", kLoad, " matched an optimizer's renamed parameters by ", how,
                        ": parameter ", (*places)[i], " is ", name, ", but was saved as ", saved[i].name,
                        '\n');
    break;
  }
  return *places;
}

/// Each group gets the saved rate of its parameters.
Tensor match_rates(const Tensor& saved_rates, const std::vector<Identity>& saved,
                   const std::vector<Identity>& own, const std::vector<size_t>& places,
                   std::vector<double> rates) {
  const std::vector<double> given = saved_rates.to_vector<double>();
  if (given.size() == rates.size()) rates = given;  // for a group without parameters
  std::vector<bool> is_set(rates.size());
  for (size_t i = 0; i < saved.size(); ++i) {
    if (saved[i].group < 0 || saved[i].group >= std::ssize(given))
      fail(kLoad, ": ", key_of(i, "group"), " is missing, or is not one of the state's ", given.size(),
           " groups");
    const int64_t group = own[places[i]].group;
    const double rate = given[saved[i].group];
    if (is_set[group] && rates[group] != rate) {
      fail(kLoad, ": the parameters of group ", group, " were saved with different learning rates, ",
           rates[group], " and ", rate, "; group them as they were");
    }
    rates[group] = rate;
    is_set[group] = true;
  }
  return tensor(rates);
}

}  // namespace

std::string key_of(size_t parameter, const std::string& field) {
  return std::to_string(parameter) + '.' + field;
}

std::optional<std::pair<size_t, std::string>> split_key(const std::string& key) {
  size_t position = 0;
  const auto [dot, error] = std::from_chars(key.data(), key.data() + key.size(), position);
  if (error != std::errc() || *dot != '.') return {};
  return std::pair(position, std::string(dot + 1));
}

void add_names(StateDict& state, const OptimizerImpl& optimizer) {
  const std::vector<Identity> parameters = identities_of(optimizer);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const auto& [name, namesake, group, shape] = parameters[i];
    if (!name.empty()) state[key_of(i, "name")] = tensor(std::vector<uint8_t>(name.begin(), name.end()));
    if (namesake >= 0) state[key_of(i, "namesake")] = tensor(namesake);
    if (optimizer.group_count() > 1) state[key_of(i, "group")] = tensor(group);
  }
}

StateDict match_by_name(const StateDict& state, const OptimizerImpl& optimizer) {
  StateDict rest = state;
  const std::vector<Identity> saved = take_identities(rest);
  const std::vector<Identity> own = identities_of(optimizer);
  if (saved.size() != own.size() || own.empty()) return rest;  // loading says what is missing or left over

  const std::vector<size_t> places = find_places(saved, own);
  StateDict matched;
  for (const auto& [key, value] : rest) {
    const auto parts = split_key(key);
    const bool moves = parts && parts->first < places.size() && key == key_of(parts->first, parts->second);
    matched[moves ? key_of(places[parts->first], parts->second) : key] = value;
  }
  if (matched.contains("lr") && saved.front().group >= 0)
    matched["lr"] = match_rates(matched["lr"], saved, own, places, optimizer.rates());
  return matched;
}

std::vector<std::string> replaced_rates(const std::vector<double>& before, const OptimizerImpl& optimizer) {
  const std::vector<double> after = optimizer.rates();
  std::vector<std::string> changes;
  for (size_t group = 0; group < before.size(); ++group) {
    if (before[group] == after[group]) continue;
    changes.push_back(concat("the lr ", exactly(before[group]),
                             before.size() > 1 ? concat(" of group ", group) : "", " becomes ",
                             exactly(after[group])));
  }
  return changes;
}

}  // namespace lockstep::detail
