
#include <lockstep/data/loading/loader.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/optim/step/optimizer_impl.h>
#include <lockstep/optim/step/state_names.h>
#include <lockstep/training/saves/snapshot.h>
#include <lockstep/training/wandb_tracker.h>

namespace lockstep::detail {
namespace {

constexpr const char* kGathering = "save_state, to gather a sharded optimizer's state";

/// Collective: the number of the gather that rank 0 wants next, which is empty if it wants no more.
std::string agree_on_gather(const dist::ProcessGroup& group, const std::string& wanted = {}) {
  return group.impl().agree(kGathering, wanted).front().payload;
}

class SnapshotBuilder {
 public:
  explicit SnapshotBuilder(const RunState& run) : run_(run), tensors_(run.prepared) {}

  Snapshot build() && {
    snapshot_.manifest.world_size = run_.group.world_size();
    snapshot_.manifest.steps = run_.steps;
    run_.logs.flush();
    add_shared(kScalerFile, run_.scaler.state_dict());
    if (const auto& scale = state_of(run_.scaler); scale && scale->agreed) {
      add_tensor(kScalerFile, kOwnScaleKey, scale->own.scale, true);
      add_tensor(kScalerFile, kOwnCountersKey, scale->own.counters, true);
    }
    add(kRandomName, &run_.random);
    for (const auto& [name, object] : run_.prepared) {
      snapshot_.manifest.objects[name] = kind_of(object);
      std::visit([&, &name = name](const auto& held) { add(name, held); }, object);
    }
    add_model_tensors();
    return std::move(snapshot_);
  }

 private:
  void add_shared(const std::string& name, StateDict state) {
    if (run_.group.rank() == 0) snapshot_.files[name].merge(state);
  }

  void add_tensor(const std::string& name, const std::string& key, const Tensor& tensor, bool per_rank) {
    if (!per_rank) return add_shared(name, {{key, tensor}});
    snapshot_.files[rank_file(run_.group.rank())][concat(name, '/', key)] = tensor;
  }

  void add_model_tensors() {
    for (const auto& [full_name, entry] : tensors_.entries()) {
      if (entry.leaf != nullptr && entry.leaf->frozen) snapshot_.manifest.frozen.insert(full_name);
      if (entry.leaf != nullptr && !entry.leaf->requires_grad)
        snapshot_.manifest.without_grad.insert(full_name);
      if (entry.first_name != full_name) {
        snapshot_.manifest.tied[full_name] = entry.first_name;
        continue;
      }
      const auto [name, key] = split_name(full_name);
      add_tensor(name, key, entry.tensor, entry.leaf != nullptr && entry.leaf->local);
    }
  }

  void add(const std::string& name, nn::Module* model) {
    add_shared(name, {});
    for (const auto& [path, flag] : frozen_flags(*model)) {
      if (*flag) snapshot_.manifest.frozen.insert(concat(name, '/', path));
    }
  }

  /// "3.exp_avg" becomes "<name of parameter 3>/exp_avg".
  void add(const std::string& name, optim::Optimizer* optimizer) {
    OptimizerImpl& impl = impl_of(*optimizer);
    const std::vector<Tensor> parameters = impl.parameters();
    const std::vector<std::string> names = tensors_.names_of(parameters);
    const auto add_of_parameter = [&](size_t i, const std::string& key, const Tensor& tensor) {
      add_tensor(name, concat(names[i], '/', key), tensor, leaf_of(parameters[i])->local);
    };
    const auto placeholder = [&](const Shape& shape, DType dtype, const OptimizerImpl::Gather& gather) {
      const size_t number = snapshot_.gathers.size();
      snapshot_.gathers.emplace_back([gather] { return gather(kGathering); });
      return snapshot_.placeholders.add(shape, dtype,
                                        [&group = run_.group, number, gather](int64_t first, int64_t count) {
                                          agree_on_gather(group, std::to_string(number));
                                          return gather(kGathering).flatten().slice(0, first, first + count);
                                        });
    };
    for (const auto& [key, tensor] : impl.shared_state(placeholder)) {
      const auto parts = split_key(key);
      parts ? add_of_parameter(parts->first, parts->second, tensor) : add_shared(name, {{key, tensor}});
    }
    for (size_t i = 0; i < parameters.size(); ++i) {
      add_of_parameter(i, kGroupKey, tensor(impl.group_of(i)));
      if (names[i].starts_with(kUnpreparedPrefix)) add_of_parameter(i, kValueKey, parameters[i].detach());
    }
  }

  void add(const std::string& name, data::DataLoader* loader) {
    const bool per_rank = run_.group.rank() != 0 && !is_sharded(*loader);
    for (const auto& [key, tensor] : loader->state_dict()) add_tensor(name, key, tensor, per_rank);
  }

  void add(const std::string& name, training::Tracker* tracker) {
    if (run_.group.rank() != 0) return;
    if (dynamic_cast<training::WandbTracker*>(tracker) == nullptr)
      return add_shared(name, tracker->state_dict());
    // It goes into rank 0's file, since syncing one more would slow a loop that saves at every step.
    for (const auto& [key, tensor] : tracker->state_dict()) add_tensor(name, key, tensor, true);
  }

  void add(const std::string& name, Generator* generator) {
    for (const auto& [key, tensor] : generator->state_dict()) add_tensor(name, key, tensor, true);
  }

  void add(const std::string& name, Tensor* tensor) {
    add_shared(name, {});
    if (!tensor->defined()) return;
    const Leaf* leaf = leaf_of(*tensor);
    add_tensor(name, kValueKey, *tensor, leaf != nullptr && leaf->local);
  }

  void add(const std::string& name, const CustomState& state) { add_shared(name, state.save()); }

  const RunState& run_;
  const ModelTensors tensors_;
  Snapshot snapshot_;
};

}  // namespace

ModelTensors::ModelTensors(const Prepared& prepared) {
  std::map<TensorIdentity, Leaf*> leaves;
  for_each_prepared<nn::Module>(prepared, [&](const std::string& name, const nn::Module& model) {
    for (const Tensor& parameter : model.parameters()) leaves[identity_of(parameter)] = leaf_of(parameter);
    for (const auto& [key, tensor] : model.state_dict()) entries_[concat(name, '/', key)].tensor = tensor;
  });
  for (auto& [name, entry] : entries_) {
    const TensorIdentity identity = identity_of(entry.tensor);
    entry.first_name = first_names_.emplace(identity, name).first->second;
    entry.leaf = leaves[identity];
  }
}

std::vector<std::string> ModelTensors::names_of(const std::vector<Tensor>& parameters) const {
  std::vector<std::string> names;
  names.reserve(parameters.size());
  int64_t unprepared = 0;
  for (const Tensor& parameter : parameters) {
    const auto found = first_names_.find(identity_of(parameter));
    names.push_back(
        found != first_names_.end()
            ? found->second
            : concat(kUnpreparedPrefix, unprepared++, parameter.name().empty() ? "" : ".", parameter.name()));
  }
  return names;
}

std::pair<std::string, std::string> split_name(const std::string& name) {
  const size_t slash = name.find('/');
  return {name.substr(0, slash), slash == std::string::npos ? "" : name.substr(slash + 1)};
}

Snapshot take_snapshot(const RunState& run) { return SnapshotBuilder(run).build(); }

void serve_gathers(const dist::ProcessGroup& group, const Snapshot& snapshot) {
  if (snapshot.gathers.empty()) return;
  std::exception_ptr failure;
  for (std::string number; !(number = agree_on_gather(group)).empty();) {
    try {
      snapshot.gathers.at(std::stoull(number))();
    } catch (const dist::MismatchError&) {
      throw;  // every rank has it, and is leaving
    } catch (const std::exception&) {
      failure = std::current_exception();  // rank 0 has it too, and is about to say that it wants no more
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lockstep::detail
