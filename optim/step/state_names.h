#pragma once

// An optimizer's state dict numbers its parameters, as in "3.exp_avg". So that a program which lists them in
// another order does not get them mixed up, the state also says who each one is:
//
//   "3.name"      its `Tensor::name()`, as u8; absent if it has none
//   "3.namesake"  only if several have that name, as in two models: how many of those were made before it
//   "3.group"     only if there are several groups: the one whose learning rate it has
//
// A state without these keys is matched by position.

#include <optional>
#include <string>
#include <vector>

#include <lockstep/core/tensor.h>

namespace lockstep::detail {

class OptimizerImpl;

std::string key_of(size_t parameter, const std::string& field);

/// The position and the field of a key such as "3.exp_avg". Nothing for a key such as "lr".
std::optional<std::pair<size_t, std::string>> split_key(const std::string& key);

void add_names(StateDict& state, const OptimizerImpl& optimizer);

/// `state` without those keys, and with parameters and rates in the optimizer's order.
StateDict match_by_name(const StateDict& state, const OptimizerImpl& optimizer);

/// For a message: each rate that a load has replaced, as in "the lr 0.1 of group 0 becomes 0.01".
std::vector<std::string> replaced_rates(const std::vector<double>& before, const OptimizerImpl& optimizer);

}  // namespace lockstep::detail
