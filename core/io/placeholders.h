#pragma once

// An optimizer's state may not fit one rank's memory. So where a save or a load lists it in a `StateDict`, it
// lists placeholders: tensors with the right shape and dtype, but no memory. Whoever needs their elements
// reads them through this class, a tensor or a piece at a time.

#include <functional>
#include <map>

#include <lockstep/core/creation.h>

namespace lockstep::detail {

class Placeholders {
 public:
  /// Gives `count` elements from number `first` on, in one dimension.
  using Reader = std::function<Tensor(int64_t first, int64_t count)>;

  Tensor add(const Shape& shape, DType dtype, Reader reader) {
    Tensor placeholder = zeros({}, {.dtype = dtype}).expand(shape);
    readers_[&placeholder.impl()] = {placeholder, std::move(reader)};
    return placeholder;
  }

  /// `tensor` may be an ordinary one too.
  Tensor read(const Tensor& tensor, int64_t first, int64_t count) const {
    const auto found = readers_.find(&tensor.impl());
    if (found != readers_.end()) return found->second.second(first, count);
    return tensor.detach().contiguous().view({tensor.numel()}).slice(0, first, first + count);
  }

 private:
  /// Each holds its placeholder, so that no other tensor gets that address.
  std::map<const TensorImpl*, std::pair<Tensor, Reader>> readers_;
};

}  // namespace lockstep::detail
