#pragma once

#include <tuple>

#include <lockstep/core/io/placeholders.h>
#include <lockstep/core/ops/loading.h>
#include <lockstep/training/accelerator/prepared.h>
#include <lockstep/training/saves/manifest.h>
#include <lockstep/training/tracking/log_queue.h>

namespace lockstep::detail {

struct Leaf;

/// All of an accelerator that a checkpoint concerns.
struct RunState {
  const dist::ProcessGroup& group;
  Device device;
  const Prepared& prepared;
  int64_t& steps;
  amp::GradScaler& scaler;
  Generator& random;
  LogQueue& logs;
};

/// The part of a save that one rank writes or reads.
struct Snapshot {
  Manifest manifest = {};
  std::map<std::string, StateDict> files = {};
  /// For the optimizers' state in `files`: all of it in a load, and what is sharded in a save.
  Placeholders placeholders = {};
  /// In a save, each of those has a collective call that gathers it. Reading a placeholder on rank 0 makes
  /// that call, while the other ranks are in `serve_gathers`.
  std::vector<std::function<Tensor()>> gathers = {};
};

/// In a rank's file, the name of the accelerator's own generator.
inline constexpr const char* kRandomName = "_random";
/// In a rank's file, under `kScalerFile`: the `LossScale::own` values, if they are not the agreed ones.
inline constexpr const char* kOwnScaleKey = "own_scale";
inline constexpr const char* kOwnCountersKey = "own_counters";
/// Starts the name of a parameter that belongs to no prepared model. Its optimizer saves it as `kValueKey`.
inline constexpr std::string_view kUnpreparedPrefix = "_unprepared/";
inline constexpr const char* kValueKey = "value";
/// An optimizer's rates are saved by group, so each parameter's group is saved too.
inline constexpr const char* kGroupKey = "group";

/// The tensors of the prepared models, each named "<model>/<key>". A tied one has several names.
class ModelTensors {
 public:
  struct Entry {
    Tensor tensor;
    std::string first_name;  ///< in sorted order, which is what it is stored under
    Leaf* leaf = nullptr;    ///< null for a buffer
  };

  explicit ModelTensors(const Prepared& prepared);

  const std::map<std::string, Entry>& entries() const { return entries_; }
  /// Of an optimizer's parameters, in order.
  std::vector<std::string> names_of(const std::vector<Tensor>& parameters) const;

 private:
  std::map<std::string, Entry> entries_;
  std::map<TensorIdentity, std::string> first_names_;
};

/// "a/b/c" as {"a", "b/c"}.
std::pair<std::string, std::string> split_name(const std::string& name);

/// What this rank has to write. It shares the memory of models and optimizers, and copies none of it.
Snapshot take_snapshot(const RunState& run);

/// Collective. Rank 0 calls it once it needs no more of the snapshot's placeholders. The others call it at
/// once, and send their pieces of whichever tensor rank 0 asks for until then.
void serve_gathers(const dist::ProcessGroup& group, const Snapshot& snapshot);

}  // namespace lockstep::detail
