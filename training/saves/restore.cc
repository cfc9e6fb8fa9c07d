// What checks its state only by loading it is loaded first, and put back if anything fails. Weights would be
// too large to put back, so they are checked first and copied last.

#include <iostream>
#include <ranges>

#include <lockstep/core/ops/in_place.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/memory_format.h>
#include <lockstep/data/loading/loader.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/optim/step/optimizer_impl.h>
#include <lockstep/optim/step/state_names.h>
#include <lockstep/training/saves/restore.h>

namespace lockstep::detail {
namespace {

constexpr const char* kTrackerKind = "tracker";

StateDict copy_of(StateDict state) {
  for (auto& [key, value] : state) {
    if (value.defined()) value = value.clone();
  }
  return state;
}

class Restorer {
 public:
  Restorer(const RunState& run, Snapshot snapshot, std::filesystem::path save)
      : run_(run),
        manifest_(std::move(snapshot.manifest)),
        states_(std::move(snapshot.files)),
        placeholders_(std::move(snapshot.placeholders)),
        save_(std::move(save)) {}

  /// Apart from loading, because a `state_dict` may be collective, and a rank whose load failed would miss
  /// it.
  void remember() {
    check_objects();
    for (const auto& [name, object] : run_.prepared) {
      if (const auto* custom = std::get_if<CustomState>(&object))
        custom_before_[name] = copy_of(custom->save());
    }
  }

  void load_reversibly() {
    merge_rank_file();
    tensors_.emplace(run_.prepared);
    for (const auto& [name, first_name] : manifest_.tied) {
      const auto [model, key] = split_name(name);
      states_[model][key] = saved_tensor(first_name);
    }
    for (const auto& [name, object] : run_.prepared)
      within(name, [&, &name = name, &object = object] {
        std::visit([&](const auto& held) { load(name, held); }, object);
      });
    check_ties();
    within(kRandomName, [&] { load(kRandomName, &run_.random); });
    within(kScalerFile, [&] { load_scaler(states_[kScalerFile]); });
  }

  void load_trackers() {
    if (run_.group.rank() != 0) return;
    run_.logs.flush();
    for_each_prepared<training::Tracker>(run_.prepared, [&](const std::string& name, auto& tracker) {
      if (manifest_.objects.contains(name)) within(name, [&] { tracker.load_state_dict(states_[name]); });
    });
  }

  void undo() {
    for (const auto& action : undo_ | std::views::reverse) {
      try {
        action();
      } catch (const std::exception& error) {
        // The error that made the load fail is the one to throw, and the others still have to be put back.
        std::cerr << concat("lockstep: a failed load_state could not be fully undone: ", error.what(), '\n');
      }
    }
  }

  void commit() {
    for (const auto& action : commit_) action();
    for_each_prepared<nn::Module>(run_.prepared, [&](const std::string& name, nn::Module& model) {
      for (const auto& [path, flag] : frozen_flags(model)) set_frozen(concat(name, '/', path), *flag);
    });
    for (const auto& [name, entry] : tensors_->entries()) {
      if (entry.leaf == nullptr) continue;
      set_frozen(name, entry.leaf->frozen);
      const bool requires_grad = !manifest_.without_grad.contains(name);
      if (std::exchange(entry.leaf->requires_grad, requires_grad) != requires_grad)
        overridden_.push_back(concat(name, " gets requires_grad_(", std::boolalpha, requires_grad, ")"));
      if (entry.leaf->trainable()) continue;
      entry.leaf->clear_grad();
      entry.leaf->gradient.release_buffer();
    }
    run_.steps = manifest_.steps;
    if (overridden_.empty() || run_.group.rank() != 0) return;
    std::string line = "lockstep: load_state overrode the program's settings: ";
    for (const std::string& setting : overridden_) line += setting + "; ";
    std::cerr << line + "to keep yours, set them after loading\n";
  }

 private:
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail("load_state: '", save_.string(), "' does not fit: ", parts...);
  }

  /// `name` is a module's, which ends in "/" or ".", or a parameter's. A module comes before all that it
  /// holds, and stands for whatever changes with it.
  void set_frozen(const std::string& name, bool& flag) {
    const bool frozen = manifest_.frozen.contains(name);
    if (std::exchange(flag, frozen) == frozen) return;
    std::set<std::string>& changed = frozen ? newly_frozen_ : newly_unfrozen_;
    for (size_t end = name.find('/'); end != std::string::npos; end = name.find('.', end + 1)) {
      if (changed.contains(name.substr(0, end + 1))) return;
    }
    changed.insert(name);
    overridden_.push_back(concat(name.substr(0, name.find_last_not_of("./") + 1),
                                 frozen ? " becomes frozen" : " becomes unfrozen"));
  }

  /// Adds the object's name to the errors of `action`.
  void within(const std::string& name, const std::function<void()>& action) const {
    try {
      action();
    } catch (const OutOfMemoryError&) {
      throw;
    } catch (const dist::MismatchError&) {
      throw;
    } catch (const Error& error) {
      refuse("'", name, "': ", error.what());
    }
  }

  void check_objects() const {
    for (const auto& [name, object] : run_.prepared) {
      const std::string kind = kind_of(object);
      const auto saved = manifest_.objects.find(name);
      if (saved == manifest_.objects.end() && kind != kTrackerKind)
        refuse("it lacks the ", kind, " '", name, "'; prepare that after loading, if it is new");
      if (saved != manifest_.objects.end() && saved->second != kind)
        refuse("'", name, "' was saved as ", saved->second, ", but is prepared as ", kind);
    }
    for (const auto& [name, kind] : manifest_.objects) {
      if (!run_.prepared.contains(name) && kind != kTrackerKind)
        refuse("it has the ", kind, " '", name,
               "', which is not prepared; call load_state after every prepare");
    }
  }

  bool is_new_rank() const { return run_.group.rank() >= manifest_.world_size; }

  void merge_rank_file() {
    for (const auto& [full_name, tensor] : states_[rank_file(is_new_rank() ? 0 : run_.group.rank())]) {
      const auto [name, key] = split_name(full_name);
      const auto found = run_.prepared.find(name);
      const PreparedObject* object = found == run_.prepared.end() ? nullptr : &found->second;
      const auto* loader = std::get_if<data::DataLoader*>(object);
      if (loader != nullptr && is_sharded(**loader)) continue;  // it was not when it was saved
      const bool is_position =
          object == nullptr || loader != nullptr || std::holds_alternative<Generator*>(*object);
      const bool is_tracker = std::get_if<training::Tracker*>(object) != nullptr;
      if (!is_position && !is_tracker && manifest_.world_size != run_.group.world_size()) {
        refuse(full_name, " is local to each of its ", manifest_.world_size,
               " ranks, so it cannot be loaded on ", run_.group.world_size());
      }
      if (!name.starts_with('_') || name == kRandomName || name == kScalerFile) states_[name][key] = tensor;
    }
  }

  Tensor saved_tensor(const std::string& full_name) {
    const auto [name, key] = split_name(full_name);
    if (!states_[name].contains(key)) refuse("it lacks ", full_name);
    return states_[name][key];
  }

  /// Two values for one tensor would mean that one of them is silently lost.
  void check_ties() {
    for (const auto& [name, entry] : tensors_->entries()) {
      if (!saved_tensor(name).is_same(saved_tensor(entry.first_name)))
        refuse(name, " is tied to ", entry.first_name, " now, but they were saved as separate tensors");
    }
  }

  /// For our own classes, which change nothing if they refuse a state.
  template <Stateful T>
  void swap_state(T& object, const StateDict& state) {
    const StateDict before = object.state_dict();
    object.load_state_dict(state);
    undo_.emplace_back([&object, before] { object.load_state_dict(before); });
  }

  /// A run may change its precision: the scale is then dropped, or found afresh.
  void load_scaler(StateDict state) {
    const std::shared_ptr<LossScale>& scale = state_of(run_.scaler);
    if (state.empty() || !scale) return;
    const auto own_scale = state.extract(kOwnScaleKey);
    const auto own_counters = state.extract(kOwnCountersKey);
    undo_.emplace_back([scale, own = scale->own.clone(), agreed = scale->agreed] {
      scale->own.scale.copy_(own.scale);
      scale->own.counters.copy_(own.counters);
      scale->agreed = agreed;
    });
    run_.scaler.load_state_dict(state);
    if (!own_scale || !own_counters) return;
    const LossScale::Values agreed = scale->own.clone();
    run_.scaler.load_state_dict({{"scale", own_scale.mapped()}, {"counters", own_counters.mapped()}});
    scale->agreed = agreed;
  }

  void plan_copy(const std::string& what, const Tensor& destination, const Tensor& source) {
    if (source.shape() != destination.shape())
      fail(what, " has shape ", destination.shape(), ", but was saved with ", source.shape());
    check_loadable("a value would be lost", what, source, destination.shape(), destination.dtype());
    check_writable(what.c_str(), destination);
    commit_.emplace_back([destination, source] { destination.copy_(source); });
  }

  void load(const std::string& name, nn::Module* model) {
    const StateDict own = model->state_dict();
    check_names("its tensors differ", states_[name], own);
    for (const auto& [key, tensor] : own) {
      const std::string full_name = concat(name, '/', key);
      const bool is_first = tensors_->entries().at(full_name).first_name == full_name;
      if (is_first) plan_copy(key, tensor, states_[name][key]);
    }
  }

  /// Turns the parameters' names back into their positions in this optimizer.
  void load(const std::string& name, optim::Optimizer* optimizer) {
    OptimizerImpl& impl = impl_of(*optimizer);
    const std::vector<Tensor> parameters = impl.parameters();
    const std::vector<std::string> names = tensors_->names_of(parameters);
    const StateDict saved = std::move(states_[name]);
    std::map<std::string, size_t> position_of;
    for (size_t i = 0; i < names.size(); ++i) {
      position_of[names[i]] = i;
      const bool is_unprepared = names[i].starts_with(kUnpreparedPrefix);
      if (!saved.contains(concat(names[i], '/', is_unprepared ? kValueKey : "step")))
        fail("it trains ", names[i], " now, but did not when it was saved; prepare the same models as then");
    }
    StateDict state;
    for (const auto& [key, tensor] : saved) {
      const size_t slash = key.rfind('/');
      if (slash == std::string::npos) {
        state[key] = tensor;
        continue;
      }
      const std::string parameter = key.substr(0, slash);
      const std::string field = key.substr(slash + 1);
      const auto found = position_of.find(parameter);
      if (found == position_of.end()) fail("it trained ", parameter, " when it was saved, but does not now");
      if (field == kValueKey) {
        plan_copy(parameter, parameters[found->second], tensor);
      } else if (field == kGroupKey) {
        if (const int64_t now = impl.group_of(found->second); tensor.item<int64_t>() != now) {
          fail(parameter, " is in group ", now, " now, but was in group ", tensor.item<int64_t>(),
               ", so it would get another group's learning rate; list the groups as they were");
        }
      } else {
        state[key_of(found->second, field)] = tensor;
      }
    }

    std::function<void()> undo = impl.remember();
    const std::vector<double> rates = impl.rates();
    impl.load_state_dict(state, placeholders_);
    for (const std::string& change : replaced_rates(rates, impl))
      overridden_.push_back(concat("in '", name, "' ", change));
    undo_.push_back(std::move(undo));
  }

  void load(const std::string& name, data::DataLoader* loader) { swap_state(*loader, states_[name]); }
  void load(const std::string& /*name*/, training::Tracker* /*tracker*/) {}

  void load(const std::string& name, const CustomState& object) {
    undo_.emplace_back([this, &name, &object] { object.load(custom_before_.at(name)); });
    object.load(states_[name]);
  }

  /// A rank that the save did not have keeps its own seed, and starts where rank 0 had got to. So it repeats
  /// no draw of an earlier run, and a generator that is the same on all ranks stays so.
  void load(const std::string& name, Generator* generator) {
    if (is_new_rank()) states_[name]["seed"] = generator->state_dict().at("seed");
    swap_state(*generator, states_[name]);
  }

  void load(const std::string& name, Tensor* tensor) {
    const Tensor saved = states_[name].contains(kValueKey) ? states_[name][kValueKey] : Tensor();
    const bool is_parameter = tensor->defined() && leaf_of(*tensor) != nullptr;
    if (is_parameter && !saved.defined()) fail("it was an undefined tensor when it was saved");
    if (is_parameter || (saved.defined() && tensor->defined() && tensor->is_contiguous(format_of(*tensor)) &&
                         saved.shape() == tensor->shape() && saved.dtype() == tensor->dtype())) {
      return plan_copy("it", *tensor, saved);
    }
    const Tensor placed =
        saved.defined() ? saved.to(tensor->defined() ? tensor->device() : run_.device) : saved;
    commit_.emplace_back([tensor, placed] { *tensor = placed; });
  }

  const RunState& run_;
  const Manifest manifest_;
  std::map<std::string, StateDict> states_;
  const Placeholders placeholders_;
  const std::filesystem::path save_;
  std::optional<ModelTensors> tensors_;
  std::map<std::string, StateDict> custom_before_;
  std::vector<std::function<void()>> undo_;
  std::vector<std::function<void()>> commit_;
  std::vector<std::string> overridden_;  ///< the program's settings that the save replaces, in words
  std::set<std::string> newly_frozen_;
  std::set<std::string> newly_unfrozen_;
};

}  // namespace

void restore(const RunState& run, Snapshot snapshot, const std::filesystem::path& save) {
  // Each rank has read the save through its own path, and perhaps from its own disk.
  const std::string action = concat("load_state of a save at step ", snapshot.manifest.steps, " with crc32 ",
                                    snapshot.manifest.crc32);
  Restorer restorer(run, std::move(snapshot), save);
  run.group.impl().run_on_all(action, [&] { restorer.remember(); });
  try {
    run.group.impl().run_on_all("load_state", [&] { restorer.load_reversibly(); });
    run.group.impl().run_on_all("load_state", [&] { restorer.load_trackers(); });
  } catch (...) {
    restorer.undo();
    throw;
  }
  run.group.impl().run_on_all("load_state", [&] { restorer.commit(); });
}

}  // namespace lockstep::detail
