#include <algorithm>
#include <iostream>
#include <unordered_set>

#include <lockstep/core/autograd/leaf.h>
#include <lockstep/core/autograd/replay_hooks.h>
#include <lockstep/core/capture/captured_step.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/in_place.h>
#include <lockstep/core/ops/loading.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/kernels/runtime/capture.h>
#include <lockstep/nn/module.h>

std::map<std::string, bool*> lockstep::detail::frozen_flags(nn::Module& module) {
  std::map<std::string, bool*> flags{{"", &module.frozen_}};
  for (const auto& [name, child] : module.children_) {
    for (const auto& [path, flag] : frozen_flags(*child)) flags[concat(name, '.', path)] = flag;
  }
  return flags;
}

namespace lockstep::nn {

using detail::fail;
using detail::Leaf;
using detail::leaf_of;

namespace {

/// Whether loading either of them would leave the same values in `destination`.
bool load_alike(const Tensor& a, const Tensor& b, const Tensor& destination) {
  if (detail::identity_of(a) == detail::identity_of(b)) return true;
  const Tensor first = a.to(destination.dtype());
  const Tensor second = b.to(destination.dtype()).to(a.device());
  return ((first == second) | (isnan(first) & isnan(second))).all().item<bool>();
}

class ModeHook final : public detail::ReplayHook {
 public:
  ModeHook(const bool& training, const bool& frozen)
      : training_(training), frozen_(frozen), was_training_(training), was_frozen_(frozen) {}

  std::string change() const override {
    if (frozen_ != was_frozen_) return "a module was frozen or unfrozen";
    return training_ == was_training_ ? "" : "a module's train mode was changed";
  }

 private:
  const bool& training_;
  const bool& frozen_;
  bool was_training_;
  bool was_frozen_;
};

}  // namespace

void Module::claim(const std::string& name) const {
  if (name.empty() || name.find('.') != std::string::npos)
    fail("Module: a name cannot be empty or contain a dot, got '", name, "'");
  if (by_name_.contains(name)) {
    fail("Module: the name '", name,
         "' is used twice; each part needs its own, since it is its checkpoint key");
  }
}

Tensor& Module::parameter(const std::string& name, const Tensor& value) {
  claim(name);
  if (value.defined() && leaf_of(value) == nullptr) {
    if (value.requires_grad())
      fail("Module: the parameter '", name,
           "' was computed from a tensor that requires a gradient; detach() it");
    value.requires_grad_();
  }
  if (value.defined() && value.name().empty()) leaf_of(value)->name = name;
  by_name_[name].first = &entries_.emplace_back(Entry{name, value, true});
  return entries_.back().tensor;
}

Tensor& Module::buffer(const std::string& name, const Tensor& value) {
  claim(name);
  by_name_[name].first = &entries_.emplace_back(Entry{name, value, false});
  return entries_.back().tensor;
}

/// Follows the parameter's name, so that the time does not depend on the module's size. The name may also
/// start with those of modules above this one.
bool Module::holds(const Tensor& parameter) const {
  const std::string path = parameter.name() + '.';
  for (size_t start = 0; start < path.size(); start = path.find('.', start) + 1) {
    const Module* module = this;
    for (size_t at = start; module != nullptr && at < path.size(); at = path.find('.', at) + 1) {
      const auto part = module->by_name_.find(path.substr(at, path.find('.', at) - at));
      if (part == module->by_name_.end()) break;
      if (part->second.first != nullptr && part->second.first->tensor.is_same(parameter)) return true;
      module = part->second.second;
    }
  }
  return false;
}

Module& Module::adopt(const std::string& name, std::unique_ptr<Module> module) {
  claim(name);
  // A tied parameter keeps the name that its first owner gave it.
  std::unordered_set<const Leaf*> seen;
  module->visit([&](const std::string& path, const Entry& entry) {
    Leaf* leaf = leaf_of(entry.tensor);
    if (entry.trainable && seen.insert(leaf).second && !holds(entry.tensor)) leaf->name = name + "." + path;
  });
  if (frozen_) module->freeze();
  by_name_[name].second = module.get();
  return *children_.emplace_back(name, std::move(module)).second;
}

void Module::visit(const Visitor& visitor, const std::string& prefix) const {
  for (const Entry& entry : entries_) {
    if (!entry.tensor.defined()) continue;
    if (entry.trainable && leaf_of(entry.tensor) == nullptr) {
      fail("Module: the parameter '", prefix, entry.name,
           "' was replaced by a tensor that cannot be trained; write into it "
           "with copy_(), or assign one on which requires_grad_() was called");
    }
    visitor(prefix + entry.name, entry);
  }
  for (const auto& [name, module] : children_) module->visit(visitor, prefix + name + ".");
}

NamedTensors Module::named_parameters() const {
  NamedTensors result;
  std::unordered_set<const Leaf*> seen;
  visit([&](const std::string& path, const Entry& entry) {
    if (entry.trainable && seen.insert(leaf_of(entry.tensor)).second) result.emplace_back(path, entry.tensor);
  });
  return result;
}

NamedTensors Module::named_buffers() const {
  NamedTensors result;
  std::unordered_set<const detail::TensorImpl*> seen;
  visit([&](const std::string& path, const Entry& entry) {
    if (!entry.trainable && seen.insert(&entry.tensor.impl()).second) result.emplace_back(path, entry.tensor);
  });
  return result;
}

std::vector<std::pair<std::string, Module*>> Module::named_modules() {
  std::vector<std::pair<std::string, Module*>> result{{"", this}};
  for (const auto& [name, child] : children_) {
    for (const auto& [path, module] : child->named_modules())
      result.emplace_back(path.empty() ? name : detail::concat(name, '.', path), module);
  }
  return result;
}

std::vector<Tensor> Module::parameters() const {
  std::vector<Tensor> result;
  for (const auto& [path, tensor] : named_parameters()) {
    if (tensor.name().empty()) leaf_of(tensor)->name = path;  // it was assigned after registration
    result.push_back(tensor);
  }
  return result;
}

std::vector<Tensor> Module::buffers() const {
  std::vector<Tensor> result;
  for (const auto& [path, tensor] : named_buffers()) result.push_back(tensor);
  return result;
}

StateDict Module::state_dict() const {
  StateDict state;
  visit([&](const std::string& path, const Entry& entry) { state.emplace(path, entry.tensor.detach()); });
  return state;
}

IncompatibleKeys Module::load_state_dict(const StateDict& state, const LoadOptions& options) {
  const char* op = "load_state_dict";
  const StateDict own = state_dict();
  if (options.strict) detail::check_names(op, state, own);
  std::unordered_set<const detail::Storage*> overwritten;
  for (const auto& [name, tensor] : own) overwritten.insert(tensor.impl().storage.get());

  const auto modes = detail::plain_modes();
  std::vector<std::pair<Tensor, Tensor>> copies;
  std::map<detail::TensorIdentity, std::string> first_names;
  for (const auto& [name, tensor] : own) {
    const auto given = state.find(name);
    if (given == state.end()) continue;
    const Tensor& source = given->second;
    detail::check_loadable(op, name, source, tensor.shape(), tensor.dtype());
    detail::check_writable(op, tensor);
    const auto [first, is_first] = first_names.emplace(detail::identity_of(tensor), name);
    if (is_first) {
      copies.emplace_back(tensor,
                          overwritten.contains(source.impl().storage.get()) ? source.clone() : source);
    } else if (!load_alike(state.at(first->second), source, tensor)) {
      fail(op, ": ", first->second, " and ", name,
           " are tied here, but the state has different values for them; "
           "untie them, or erase one and pass {.strict = false}");
    }
  }
  for (const auto& [destination, source] : copies) destination.copy_(source);

  IncompatibleKeys keys{detail::names_only_in(own, state), detail::names_only_in(state, own)};
  if (copies.empty() && !own.empty()) {
    std::cerr << detail::concat("lockstep: ", op, " loaded nothing: no name matches. The module has '",
                                own.begin()->first, "', and the state ",
                                state.empty() ? "is empty" : "has '" + state.begin()->first + "'", '\n');
  }
  return keys;
}

void Module::note_mode() const {
  if (detail::step_in_capture != nullptr)
    detail::step_in_capture->hook<ModeHook>(hook_owner_, training_, frozen_);
}

bool Module::is_training() const {
  note_mode();
  return training_ && !frozen_;
}

void Module::train(bool mode) {
  note_mode();
  training_ = mode;
  for (const auto& [name, module] : children_) module->train(mode);
}

void Module::set_frozen(bool frozen) {
  note_mode();
  frozen_ = frozen;
  for (const auto& [name, module] : children_) module->set_frozen(frozen);
}

void Module::freeze() {
  for (const Tensor& parameter : parameters()) {
    Leaf& leaf = *leaf_of(parameter);
    note_leaf(leaf, detail::LeafUse::Trainable);
    leaf.frozen = true;
    leaf.clear_grad();
    if (detail::step_in_capture == nullptr)
      leaf.gradient.release_buffer();  // a graph may be using the buffer
  }
  set_frozen(true);
}

void Module::unfreeze() {
  for (const Tensor& parameter : parameters()) {
    note_leaf(*leaf_of(parameter), detail::LeafUse::Trainable);
    leaf_of(parameter)->frozen = false;
  }
  set_frozen(false);
}

void Module::to(Device device) {
  visit([&](const std::string& /*path*/, const Entry& entry) {
    detail::relocate(entry.tensor, device, entry.tensor.dtype());
  });
}

void Module::to(DType dtype) {
  if (!is_floating_point(dtype)) fail("to: a module's dtype must be floating-point, got ", dtype);
  visit([&](const std::string& /*path*/, const Entry& entry) {
    if (is_floating_point(entry.tensor.dtype())) detail::relocate(entry.tensor, entry.tensor.device(), dtype);
  });
}

void Module::to(MemoryFormat format) {
  kernels::refuse_in_capture("Module::to");
  visit([&](const std::string& /*path*/, const Entry& entry) {
    const Tensor& tensor = entry.tensor;
    const bool opts_in = format == MemoryFormat::ChannelsLast;
    if (tensor.dim() != 4 || tensor.impl().opted_in == opts_in) return;
    if (!opts_in && !tensor.is_contiguous())
      detail::relocate(tensor, tensor.device(), tensor.dtype(), /*to_contiguous=*/true);
    tensor.impl().opted_in = opts_in;
    ++tensor.impl().storage->relocations;  // so that a graph which has captured it notices
  });
}

void Module::zero_grad() {
  for (const Tensor& parameter : parameters()) leaf_of(parameter)->zero_grad();
}

}  // namespace lockstep::nn
