#pragma once

#include <concepts>
#include <functional>
#include <list>

#include <lockstep/core/detail/lifeline.h>
#include <lockstep/core/tensor.h>

namespace lockstep::nn {
class Module;
}

namespace lockstep::detail {
/// The flag that `freeze` sets in a module and in each one below it, by path: "", "block." and so on.
std::map<std::string, bool*> frozen_flags(nn::Module& module);
}  // namespace lockstep::detail

namespace lockstep::nn {

struct LoadOptions {
  /// Missing and unexpected names are an error. A wrong shape always is.
  bool strict = true;
};

/// What a load that is not strict has left out, in sorted order.
struct IncompatibleKeys {
  std::vector<std::string> missing_keys = {};     ///< the module's, whose values stay as they were
  std::vector<std::string> unexpected_keys = {};  ///< the state's, which were not used
};

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

/// Gets a layer's input and output. It returns what to use instead of the output, or `{}` to keep that.
using ForwardHook = std::function<Tensor(const Tensor& input, const Tensor& output)>;

/// A hook stays until this removes it, or its layer is gone.
class RemovableHandle {
 public:
  void remove() const;

 private:
  friend class Module;
  std::weak_ptr<ForwardHook> hook_;
};

/// A tree of layers. Derive from it, declare each part once, and add an `operator()`:
///
///     struct Net : nn::Module {
///       nn::Linear& hidden = child("hidden", nn::Linear(100, 10));
///       Tensor operator()(const Tensor& x) { return relu(hidden(x)); }
///     };
///
/// Parts live on the heap, so references to them survive a move. A module cannot be copied.
class Module {
 public:
  Module() = default;
  Module(Module&&) = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  Module& operator=(Module&&) = delete;
  virtual ~Module() = default;

  /// Every parameter once, frozen ones too: a module's own, and then those of each child, both in the order
  /// of declaration. Each knows its `name()`.
  std::vector<Tensor> parameters() const;
  /// Every buffer once, in the same order.
  std::vector<Tensor> buffers() const;
  /// The same two, each with its first path from this module.
  NamedTensors named_parameters() const;
  NamedTensors named_buffers() const;
  /// This module, as "", and then each one below it, before its own children.
  std::vector<std::pair<std::string, Module*>> named_modules();
  /// Parameters and buffers under PyTorch's names, detached but sharing their data. So training changes them
  /// too: `clone()` each to keep today's values.
  StateDict state_dict() const;
  /// Copies values in. It is an error if a dtype cannot hold one, or if tied tensors are given different
  /// ones. If no name matches, a load that is not strict says so on stderr. On an error nothing has been
  /// changed.
  IncompatibleKeys load_state_dict(const StateDict& state, const LoadOptions& options = {});

  void train(bool mode = true);
  void eval() { train(false); }
  /// False in eval mode and while frozen.
  bool is_training() const;

  /// Stops gradients, updates, dropout and running statistics for all that this module reaches, and
  /// drops its gradients. It outlasts `train()`. Gradients still flow through to the inputs.
  void freeze();
  void unfreeze();

  /// Moves parameters, gradients and buffers. Handles and optimizers that refer to them stay valid.
  void to(Device device);
  /// The same for the dtype of those that are floating-point.
  void to(DType dtype);
  /// With `ChannelsLast`, its convolutions take images in either format and give that one. Weights keep their
  /// own order, so saves and optimizers are the same in both.
  void to(MemoryFormat format);
  void zero_grad();

  /// For the library's layers, `Sequential` included. On a module of your own it is an error, since nothing
  /// of ours runs between it and its caller. Hooks run in the order of registration, and again in a
  /// `checkpoint`'s backward.
  /// A `CudaGraph` replays their ops without calling them.
  RemovableHandle register_forward_hook(ForwardHook hook);
  /// For a hook that only reads, and returns nothing.
  template <class Hook>
    requires std::is_void_v<std::invoke_result_t<Hook&, const Tensor&, const Tensor&>>
  RemovableHandle register_forward_hook(Hook hook) {
    return register_forward_hook(ForwardHook([hook](const Tensor& input, const Tensor& output) mutable {
      hook(input, output);
      return Tensor();
    }));
  }

 protected:
  template <std::derived_from<Module> M>
  M& child(const std::string& name, M module) {
    return static_cast<M&>(adopt(name, std::make_unique<M>(std::move(module))));
  }
  /// Registers a trainable tensor, or an undefined one as absent. Assigning another parameter to the
  /// returned reference ties the two.
  Tensor& parameter(const std::string& name, const Tensor& value);
  /// Registers state that is saved and moved but not trained.
  Tensor& buffer(const std::string& name, const Tensor& value);

 private:
  friend std::map<std::string, bool*> detail::frozen_flags(Module& module);
  friend std::ostream& operator<<(std::ostream& out, const Module& module);

  struct Entry {
    std::string name;
    Tensor tensor;
    bool trainable;
  };
  using Visitor = std::function<void(const std::string& path, const Entry& entry)>;

  Module& adopt(const std::string& name, std::unique_ptr<Module> module);
  void claim(const std::string& name) const;
  bool holds(const Tensor& parameter) const;
  void visit(const Visitor& visitor, const std::string& prefix = "") const;
  void set_frozen(bool frozen);
  void print_module_tree(std::ostream& out, int depth) const;
  /// Before the mode is read or changed, for a `CudaGraph` that is being captured.
  void note_mode() const;

  std::list<Entry> entries_;
  std::vector<std::pair<std::string, std::unique_ptr<Module>>> children_;
  std::map<std::string, std::pair<const Entry*, const Module*>> by_name_;  ///< one of each pair is null
  bool training_ = true;
  bool frozen_ = false;
  detail::HookOwner hook_owner_;
};

/// Prints the tree of modules, with their tensors' shapes and their numbers of parameters (printing.cc).
std::ostream& operator<<(std::ostream& out, const Module& module);

}  // namespace lockstep::nn

namespace lockstep::detail {

/// What the library's layers derive from. Each passes its result through `hooked` (hooks.cc).
class HookedLayer : public nn::Module {
 protected:
  Tensor hooked(const Tensor& input, Tensor output) const;
  bool has_hooks() const;

 private:
  friend class nn::Module;
  std::vector<std::shared_ptr<nn::ForwardHook>> hooks_;  ///< one that was removed is empty
  HookOwner hooks_owner_;
};

}  // namespace lockstep::detail
