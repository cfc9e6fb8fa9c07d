#pragma once

#include <lockstep/training/accelerator.h>

namespace lockstep::detail {

/// Anything whose state can be taken and put back, such as a number or a scheduler.
struct CustomState {
  std::function<StateDict()> save;
  std::function<void(const StateDict&)> load;
};

CustomState state_of_value(int64_t& value);
CustomState state_of_value(double& value);
CustomState state_of_value(std::string& value);

using PreparedObject = std::variant<nn::Module*, optim::Optimizer*, data::DataLoader*, training::Tracker*,
                                    Generator*, Tensor*, CustomState>;
/// By name, so that nothing depends on the order of preparing.
using Prepared = std::map<std::string, PreparedObject>;

/// Calls `visit(name, object)` for each one that is a T.
template <class T, class Visitor>
void for_each_prepared(const Prepared& prepared, const Visitor& visit) {
  for (const auto& [name, object] : prepared) {
    if (T* const* found = std::get_if<T*>(&object)) visit(name, **found);
  }
}

/// As a checkpoint's manifest names it: "model", "optimizer" and so on.
const char* kind_of(const PreparedObject& object);

/// Whether a name can be that of a file in a save: it is no path, and cannot clash with `_scaler` or
/// `_rank-N`.
bool is_valid_name(const std::string& name);

/// Refuses a name that is invalid or taken, and an object that is there already.
void check_new(const Prepared& prepared, const std::string& name, const PreparedObject& object);

}  // namespace lockstep::detail
