#pragma once

// The host's side of a captured step. A replay runs no host code, so whatever host state the step read or
// changed leaves a part here, which says whether the capture still holds and repeats the change.

#include <map>
#include <typeindex>
#include <unordered_set>

#include <lockstep/core/detail/lifeline.h>
#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep::detail {

class Recording {
 public:
  /// Made when the step first meets some state, before it changes it.
  class Part {
   public:
    virtual ~Part() = default;

    /// The step's function has returned or thrown.
    virtual void finish() {}
    /// The recorded work will never run, so the host has to forget that it was queued.
    virtual void undo() {}
    /// What the function has left unfinished, in words. Empty if nothing.
    virtual std::string left_open() const { return {}; }
    /// Why the capture does not hold for the state as it is now. Empty if it does.
    virtual std::string change() const { return {}; }

    virtual void before_replay() {}
    /// Does to the host's state what the function did. Versions have been bumped already.
    virtual void after_replay() {}
    /// After the first launch and after each replay.
    virtual void after_launch() {}
    /// Last of all, since it may raise the errors of earlier steps.
    virtual void poll() {}
  };

  /// Records this thread's work until `finish`.
  explicit Recording(std::unique_ptr<kernels::Capture> capture);
  ~Recording();
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  /// Never that of another recording, and never 0.
  uint64_t id() const { return id_; }
  kernels::Capture& capture() const { return *capture_; }

  /// The one T for the owner of `lifeline`, made from `arguments` if this is the first time. It is not
  /// used once that owner is gone.
  template <class T, class... Arguments>
  T& part(const Lifeline& lifeline, Arguments&&... arguments) {
    const std::shared_ptr<const void> token = token_of(lifeline);
    Part*& known = index_[{token.get(), typeid(T)}];
    if (known == nullptr) {
      auto made = std::make_unique<T>(std::forward<Arguments>(arguments)...);
      known = parts_.emplace_back(Entry{token, std::move(made)}).part.get();
    }
    return static_cast<T&>(*known);
  }

  /// `is_new` if the step has just made it.
  void note(const TensorImpl& tensor, bool is_new);

  /// Stops recording, and runs the work for the first time. If that throws, none of it ran.
  void finish();
  std::string left_open() const;
  std::string change() const;
  /// Needs an empty `change()`.
  void replay();
  void poll();

 private:
  struct Entry {
    std::weak_ptr<const void> owner;
    std::unique_ptr<Part> part;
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

  static std::shared_ptr<const void> token_of(const Lifeline& lifeline);
  void count_writes();

  std::unique_ptr<kernels::Capture> capture_;
  uint64_t id_;
  std::vector<Entry> parts_;
  std::vector<Memory> memory_;
  // While it records. The weak pointers above keep these addresses from being used again.
  std::map<std::pair<const void*, std::type_index>, Part*> index_;
  std::unordered_set<const Storage*> seen_;
};

}  // namespace lockstep::detail
