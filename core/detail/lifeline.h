#pragma once

#include <memory>

namespace lockstep::detail {

/// A member of any object that has a `ReplayHook`. Through it a `CapturedStep` learns that the object was
/// destroyed or moved. This header keeps its place because released headers include it.
class HookOwner {
 public:
  HookOwner() = default;
  HookOwner(HookOwner&& other) noexcept { other.token_.reset(); }
  HookOwner& operator=(HookOwner&& /*other*/) noexcept { return *this; }

 private:
  friend class CapturedStep;

  mutable std::shared_ptr<const void> token_;  ///< made when it is first needed
};

}  // namespace lockstep::detail
