#pragma once

// All that training keeps beside a tensor. `requires_grad_()` makes it, and backward, the optimizers and the
// ranks all meet here, which is why none of them has to know the others.

#include <atomic>
#include <mutex>

#include <lockstep/core/autograd/gradient.h>
#include <lockstep/core/autograd/reducer.h>

namespace lockstep::detail {

/// A parameter in 16 bits, for autocast. It is current exactly while the parameter has the version at which
/// the copy was written. An optimizer's step writes both, so in training it is cast only once.
class HalfCopy {
 public:
  /// The copy of `parameter`, cast anew only if it is stale or of another dtype. Threads that share a model
  /// for inference may call this at once.
  Tensor get(const Tensor& parameter, DType dtype);
  /// Undefined if there is none.
  const Tensor& values() const { return values_; }
  bool is_current(uint64_t parameter_version) const {
    return values_.defined() && version_ == parameter_version;
  }
  /// For a kernel that has written it together with the parameter.
  void mark_current(uint64_t parameter_version) { version_ = parameter_version; }
  void drop() { values_ = {}; }

 private:
  Tensor values_;
  std::atomic<uint64_t> version_ = 0;
  std::mutex mutex_;
};

struct Leaf : Node {
  explicit Leaf(const Tensor& tensor) : Node(Kind::Leaf, tensor), storage(tensor.impl().storage) {}

  bool trainable() const { return requires_grad && !frozen; }
  bool has_grad() const { return !gradient.is_empty(); }
  /// Its name, or else `fallback`.
  std::string describe(const std::string& fallback) const { return name.empty() ? fallback : name; }
  /// `Gradient::clear`, with what a capture has to know of it.
  void clear_grad();
  /// The same at the user's request. If no step has seen the gradient, it still adjusts its loss scale.
  void zero_grad();
  /// Refuses `op` if the gradient is spoiled: by a backward that failed, or by the loss of its other pieces.
  void check_not_spoiled(const char* op) const;

  /// Remembers the values' version, by which `was_written_since_backward` recognises an update by hand.
  void note_backward() { version_at_backward = values_version(); }
  bool was_written_since_backward() const { return values_version() != version_at_backward; }
  uint64_t values_version() const;

  std::string name;
  bool requires_grad = true;
  bool frozen = false;         ///< by `Module::freeze`
  Reducer* reducer = nullptr;  ///< set while a `DataParallel` of several ranks covers it
  bool local = false;          ///< meant to differ between ranks
  LeafShard shard;

  Gradient gradient{*this};
  HalfCopy half_copy;
  std::weak_ptr<Storage> storage;  ///< of the values
  uint64_t version_at_backward = 0;
  const uint64_t number = ++made;  ///< grows with each leaf made
  static inline std::atomic<uint64_t> made = 0;
  HookOwner hook_owner;
};

/// Null unless `requires_grad_()` was called on the tensor.
inline Leaf* leaf_of(const Tensor& tensor) {
  Node* node = tensor.impl().node.get();
  return node != nullptr && node->kind == Node::Kind::Leaf ? static_cast<Leaf*>(node) : nullptr;
}

/// The reducer of those leaves that have one, or null. Two different ones are an error.
Reducer* reducer_of(const char* op, std::span<Leaf* const> leaves);

/// Gives every handle of `tensor` a new device and dtype, and moves its gradient along.
void relocate(const Tensor& tensor, Device device, DType dtype, bool to_contiguous = false);

}  // namespace lockstep::detail
