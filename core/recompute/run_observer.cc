#include <algorithm>

#include <lockstep/core/recompute/run_observer.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

uint64_t begin_epoch() { return storage_epoch.fetch_add(1, std::memory_order_relaxed) + 1; }

std::string describe(const std::string& name, const Shape& shape) {
  return concat(name.empty() ? "a tensor" : name, " of shape ", shape);
}

template <class... Parts>
[[noreturn]] void refuse_difference(const Parts&... parts) {
  fail("checkpoint: the recomputation differs from the forward: ", parts...,
       ". Until the backward, keep what the function captures, the train mode and the frozen set as they "
       "were; "
       "pass a variable that changes as an input");
}

/// Tensors from before `epoch` are told apart by address, and all others only by their layout.
class Fingerprint {
 public:
  explicit Fingerprint(uint64_t epoch) : epoch_(epoch) {}

  void add(const TensorOrScalar& operand) {
    mix(operand.real());
    mix(operand.integer());
    if (!operand.tensor().defined()) return;
    const TensorImpl& tensor = operand.tensor().impl();
    for (const int64_t size : tensor.shape) mix(size);
    for (const int64_t stride : tensor.strides) mix(stride);
    mix(tensor.dtype);
    mix(tensor.device.index());
    mix(operand.tensor().requires_grad());
    mix(tensor.storage->epoch < epoch_ ? tensor.data : nullptr);
  }

  size_t value() const { return value_; }

 private:
  template <class T>
  void mix(T part) {
    value_ = (value_ ^ std::hash<T>()(part)) * 0x9E3779B97F4A7C15 + 1;
    value_ ^= value_ >> 32;
  }

  uint64_t epoch_;
  size_t value_ = 0;
};

}  // namespace

void ObservedRun::check_reads() const {
  for (const auto& [address, read] : reads) {
    const std::shared_ptr<Storage> storage = read.storage.lock();
    if (storage == nullptr && read.recorded) {
      fail("checkpoint: ", describe(read.name, read.shape),
           " that the function read no longer exists; pass it as an input, or capture it by value");
    }
    if (storage != nullptr && storage->version != read.version) {
      fail("checkpoint: ", describe(read.name, read.shape),
           " that the function read was changed in place (version ", read.version, ", now ", storage->version,
           "); run backward before the optimizer's step or the write, or repeat the forward");
    }
  }
}

RunObserver::RunObserver()
    : previous_(current_observer),
      outer_(current_run_observer()),
      root_(outer_ != nullptr ? outer_->root_ : this),
      run_{.modes = thread_modes, .first_epoch = begin_epoch()} {
  generator_for(current_generator());
  current_observer = this;
}

RunObserver::RunObserver(const ObservedRun& repeated)
    : previous_(current_observer), run_{.first_epoch = begin_epoch()}, repeated_(&repeated) {
  for (const auto& [original, copy] : repeated.generators) stand_ins_.push_back({original, duplicate(*copy)});
  previous_generator_ = std::exchange(current_generator(), stand_ins_.front().copy);
  current_observer = this;
}

RunObserver::~RunObserver() {
  if (previous_generator_) current_generator() = std::move(previous_generator_);
  current_observer = previous_;
}

std::shared_ptr<GeneratorImpl> RunObserver::generator_for(const std::shared_ptr<GeneratorImpl>& generator) {
  ObservedRun::Draws found{generator, generator};
  for (const ObservedRun::Draws& stand_in : root_->stand_ins_) {
    if (stand_in.original == generator || stand_in.copy == generator) found = stand_in;
  }
  for (RunObserver* observer = this; observer != nullptr; observer = observer->outer_) {
    std::vector<ObservedRun::Draws>& known = observer->run_.generators;
    if (std::ranges::find(known, found.original, &ObservedRun::Draws::original) == known.end())
      known.push_back({found.original, duplicate(*found.copy)});
  }
  return found.copy;
}

void RunObserver::note_read(const Tensor& tensor, bool recorded) {
  if (!tensor.defined()) return;
  for (RunObserver* observer = this; observer != nullptr; observer = observer->outer_)
    observer->add_read(tensor, recorded);
}

void RunObserver::add_read(const Tensor& tensor, bool recorded) {
  const std::shared_ptr<Storage>& storage = tensor.impl().storage;
  if (storage->epoch >= run_.first_epoch) return;
  if (repeated_ == nullptr) {
    const auto [entry, is_new] = run_.reads.try_emplace(storage.get());
    if (is_new) entry->second = {storage, storage->version, tensor.name(), tensor.shape()};
    entry->second.recorded = entry->second.recorded || recorded;
    return;
  }
  // The first run may have made something to keep, such as a mask.
  const bool made_by_first_call =
      storage->epoch >= repeated_->first_epoch && storage->epoch < repeated_->end_epoch;
  if (!made_by_first_call && !repeated_->reads.contains(storage.get()))
    refuse_difference("it reads ", describe(tensor.name(), tensor.shape()), " that the forward did not");
}

void RunObserver::note_op(const std::shared_ptr<OpNode>& node, std::span<const TensorOrScalar> inputs) {
  for (const TensorOrScalar& input : inputs) note_read(input.tensor(), true);
  for (const Saved& saved : node->saved) note_read(saved.value.tensor(), true);
  for (RunObserver* observer = this; observer != nullptr; observer = observer->outer_)
    observer->add_op(*node, inputs);
  nodes.push_back(node);
}

void RunObserver::add_op(const OpNode& node, std::span<const TensorOrScalar> inputs) {
  Fingerprint fingerprint((repeated_ != nullptr ? *repeated_ : run_).first_epoch);
  for (const TensorOrScalar& input : inputs) fingerprint.add(input);
  for (const Saved& saved : node.saved) fingerprint.add(saved.value);
  const size_t index = run_.ops.size();
  const ObservedRun::Op& op =
      run_.ops.emplace_back(ObservedRun::Op{node.name, node.shape, fingerprint.value()});
  if (repeated_ == nullptr) return;

  if (index >= repeated_->ops.size())
    refuse_difference("it goes on with ", op.name, " where the forward ended");
  const ObservedRun::Op& first = repeated_->ops[index];
  if (op.name != first.name || op.shape != first.shape) {
    refuse_difference("op ", index, " is ", op.name, " of shape ", op.shape, ", but was ", first.name,
                      " of shape ", first.shape);
  }
  if (op.fingerprint != first.fingerprint)
    refuse_difference("op ", index, ", ", op.name, ", has other operands");
}

void RunObserver::check_write(const char* op, const Tensor& destination) const {
  if (!repeats() || destination.impl().storage->epoch >= root_->run_.first_epoch) return;
  fail("checkpoint: the recomputation would apply ", op, " a second time to ",
       describe(destination.name(), destination.shape()), "; skip that write if is_recomputing()");
}

ObservedRun RunObserver::finish() {
  if (repeated_ != nullptr && run_.ops.size() < repeated_->ops.size())
    refuse_difference("it ends where the forward went on with ", repeated_->ops[run_.ops.size()].name);
  run_.end_epoch = begin_epoch();
  return std::move(run_);
}

}  // namespace lockstep::detail
