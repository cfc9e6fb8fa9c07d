#pragma once

// The host's side of a step that is captured as a CUDA graph.
//
// A replay launches the same kernels on the same addresses, and runs none of the step's host code. But that
// code reads host state (is this parameter frozen?) and changes it (the count of micro-batches). So each
// piece of host state that the step touches registers a `ReplayHook`, which keeps this invariant: after N
// replays, the host and the device are exactly as after N eager calls. A hook either repeats the change, or
// reports that its state is no longer what was captured, and `CudaGraph` then captures again.
//
// For example, a step with dropout draws once from the generator. Its hook notes "1 draw" at the capture, and
// adds 1 to the host's count after each replay.
//
// New host state that a step uses needs a hook, or a call of `kernels::refuse_in_capture`.

#include <map>
#include <typeindex>
#include <unordered_set>

#include <lockstep/core/detail/lifeline.h>
#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep::detail {

/// Made when the step first meets some state, before it changes it. The methods are in the order of their
/// calls.
class ReplayHook {
 public:
  virtual ~ReplayHook() = default;

  /// The step's function has returned or thrown.
  virtual void finish() {}
  /// The capture has failed, so its work will never run. Puts the state back to what it was before.
  virtual void undo() {}
  /// What the function has left unfinished, in words for an error. Empty if nothing.
  virtual std::string left_open() const { return {}; }
  /// Why the capture does not hold for the state as it is now, in words. Empty if it does.
  virtual std::string change() const { return {}; }

  virtual void before_replay() {}
  /// Does to the host's state what the function did. The versions of written tensors have been raised
  /// already.
  virtual void after_replay() {}
  /// After the first launch and after each replay.
  virtual void after_launch() {}
  /// Last of all, since it may raise the errors of earlier steps.
  virtual void poll() {}
};

class CapturedStep {
 public:
  /// Captures this thread's work until `finish`.
  explicit CapturedStep(std::unique_ptr<kernels::Capture> capture);
  ~CapturedStep();
  CapturedStep(const CapturedStep&) = delete;
  CapturedStep& operator=(const CapturedStep&) = delete;

  /// Never that of another capture, and never 0.
  uint64_t id() const { return id_; }
  kernels::Capture& capture() const { return *capture_; }

  /// The one hook of type T for `owner`, made from `arguments` if this is the first time. If the owner is
  /// destroyed or moved, the capture no longer holds and the hook is not called again.
  template <class T, class... Arguments>
  T& hook(const HookOwner& owner, Arguments&&... arguments) {
    const std::shared_ptr<const void> token = token_of(owner);
    ReplayHook*& known = index_[{token.get(), typeid(T)}];
    if (known == nullptr) {
      auto made = std::make_unique<T>(std::forward<Arguments>(arguments)...);
      known = hooks_.emplace_back(Entry{token, std::move(made)}).hook.get();
    }
    return static_cast<T&>(*known);
  }

  /// Remembers that the step uses the tensor's memory. `is_new` if the step has just allocated it.
  void note(const TensorImpl& tensor, bool is_new);

  /// Stops capturing, and runs the work for the first time. If that throws, none of it ran.
  void finish();
  /// These two give the first answer of any hook, or for `change` of any tensor that the step uses.
  std::string left_open() const;
  std::string change() const;
  /// Needs an empty `change()`.
  void replay();
  void poll();

 private:
  struct Entry {
    std::weak_ptr<const void> owner;
    std::unique_ptr<ReplayHook> hook;
  };

  struct Memory {
    std::weak_ptr<Storage> storage;
    Shape shape;
    bool on_host;
    bool is_new;
    uint64_t version;  ///< when it was first met
    uint64_t relocations;
    uint64_t writes = 0;

    std::string change() const;
  };

  static std::shared_ptr<const void> token_of(const HookOwner& owner);
  void count_writes();

  std::unique_ptr<kernels::Capture> capture_;
  uint64_t id_;
  std::vector<Entry> hooks_;
  std::vector<Memory> memory_;
  // While it captures. The weak pointers above keep these addresses from being used again.
  std::map<std::pair<const void*, std::type_index>, ReplayHook*> index_;
  std::unordered_set<const Storage*> seen_;
};

}  // namespace lockstep::detail
