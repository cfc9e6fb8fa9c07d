#include <mutex>

#include <lockstep/core/capture/captured_step.h>

namespace lockstep::detail {
namespace {

std::atomic<uint64_t> recordings_made = 0;

}  // namespace

void note_in_recording(const TensorImpl& tensor, bool is_new) { current_recording->note(tensor, is_new); }

Recording::Recording(std::unique_ptr<kernels::Capture> capture)
    : capture_(std::move(capture)), id_(++recordings_made) {
  current_recording = this;
}

Recording::~Recording() {
  if (current_recording == this) current_recording = nullptr;
}

std::shared_ptr<const void> Recording::token_of(const Lifeline& lifeline) {
  static std::mutex mutex;  // threads may share a model for inference
  const std::lock_guard lock(mutex);
  if (!lifeline.token_) lifeline.token_ = std::make_shared<char>();
  return lifeline.token_;
}

void Recording::note(const TensorImpl& tensor, bool is_new) {
  if (!tensor.storage || !seen_.insert(tensor.storage.get()).second) return;
  memory_.push_back({.storage = tensor.storage,
                     .shape = tensor.shape,
                     .on_host = tensor.device.is_cpu(),
                     .is_new = is_new,
                     .version = tensor.storage->version,
                     .relocations = tensor.storage->relocations});
}

std::string Recording::Memory::change() const {
  if (is_new) return {};
  const std::shared_ptr<Storage> now = storage.lock();
  const char* what = !now                                 ? "freed or replaced"
                     : now->relocations != relocations    ? "moved by to()"
                     : on_host && now->version != version ? "written"
                                                          : nullptr;
  if (what == nullptr) return {};
  return concat("a ", on_host ? "CPU " : "", "tensor of shape ", shape, " from outside the function was ",
                what);
}

void Recording::count_writes() {
  std::erase_if(memory_, [](const Memory& memory) {
    return memory.is_new && (memory.on_host || memory.storage.expired());
  });
  for (Memory& memory : memory_) {
    // What the step made and someone kept is written again by each replay.
    if (const auto storage = memory.storage.lock())
      memory.writes = storage->version - memory.version + (memory.is_new ? 1 : 0);
  }
}

void Recording::finish() {
  current_recording = nullptr;
  index_.clear();
  seen_ = {};
  std::erase_if(parts_, [](const Entry& entry) { return entry.owner.expired(); });
  for (const Entry& entry : parts_) entry.part->finish();
  count_writes();
  try {
    capture_->end();
    capture_->launch();
  } catch (...) {
    for (const Entry& entry : parts_) entry.part->undo();
    throw;
  }
  for (const Entry& entry : parts_) entry.part->after_launch();
}

std::string Recording::left_open() const {
  // A window is met after the parameters whose gradients it leaves, and explains them.
  for (auto entry = parts_.rbegin(); entry != parts_.rend(); ++entry) {
    if (std::string what = entry->part->left_open(); !what.empty()) return what;
  }
  return {};
}

std::string Recording::change() const {
  for (const Entry& entry : parts_) {
    if (entry.owner.expired()) return "something that the function uses was moved or destroyed";
    if (std::string what = entry.part->change(); !what.empty()) return what;
  }
  for (const Memory& memory : memory_) {
    if (std::string what = memory.change(); !what.empty()) return what;
  }
  return {};
}

void Recording::replay() {
  for (const Entry& entry : parts_) entry.part->before_replay();
  capture_->launch();
  for (const Memory& memory : memory_) {
    if (memory.writes == 0) continue;
    if (const auto storage = memory.storage.lock()) storage->version += memory.writes;
  }
  for (const Entry& entry : parts_) entry.part->after_replay();
  for (const Entry& entry : parts_) entry.part->after_launch();
}

void Recording::poll() {
  for (const Entry& entry : parts_) entry.part->poll();
}

}  // namespace lockstep::detail
