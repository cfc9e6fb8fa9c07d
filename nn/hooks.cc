#include <algorithm>

#include <lockstep/core/capture/captured_step.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/nn/module.h>

namespace lockstep {
namespace {

using HookList = std::vector<std::shared_ptr<nn::ForwardHook>>;

HookList active_hooks(HookList hooks) {
  std::erase_if(hooks, [](const auto& hook) { return !*hook; });
  return hooks;
}

/// Has a graph captured again when a layer in it gains or loses a hook.
class HookWatch final : public detail::ReplayHook {
 public:
  explicit HookWatch(const HookList& hooks) : hooks_(hooks), captured_(active_hooks(hooks)) {}

  std::string change() const override {
    return active_hooks(hooks_) == captured_ ? "" : "a forward hook was registered or removed";
  }

 private:
  const HookList& hooks_;
  HookList captured_;
};

}  // namespace

void nn::RemovableHandle::remove() const {
  if (const auto hook = hook_.lock()) *hook = nullptr;
}

nn::RemovableHandle nn::Module::register_forward_hook(ForwardHook hook) {
  const char* op = "register_forward_hook";
  auto* layer = dynamic_cast<detail::HookedLayer*>(this);
  if (layer == nullptr)
    detail::fail(op,
                 ": only the library's layers call hooks; wrap this module in a Sequential, and register the "
                 "hook on that");
  if (!hook) detail::fail(op, ": the hook is empty");
  layer->hooks_ = active_hooks(layer->hooks_);
  RemovableHandle handle;
  handle.hook_ = layer->hooks_.emplace_back(std::make_shared<ForwardHook>(std::move(hook)));
  return handle;
}

bool detail::HookedLayer::has_hooks() const {
  if (step_in_capture != nullptr) step_in_capture->hook<HookWatch>(hooks_owner_, hooks_);
  return std::ranges::any_of(hooks_, [](const auto& hook) { return static_cast<bool>(*hook); });
}

Tensor detail::HookedLayer::hooked(const Tensor& input, Tensor output) const {
  if (!has_hooks()) return output;
  for (const auto& registered : active_hooks(hooks_)) {
    const nn::ForwardHook hook = *registered;  // a copy, since it may remove itself
    if (const Tensor replacement = hook ? hook(input, output) : Tensor(); replacement.defined())
      output = replacement;
  }
  return output;
}

}  // namespace lockstep
