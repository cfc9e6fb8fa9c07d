#include <mutex>

#include <lockstep/core/capture/captured_step.h>

namespace lockstep::detail {
namespace {

std::atomic<uint64_t> captures_made = 0;

}  // namespace

void note_in_capture(const TensorImpl& tensor, bool is_new) { step_in_capture->note(tensor, is_new); }

CapturedStep::CapturedStep(std::unique_ptr<kernels::Capture> capture)
    : capture_(std::move(capture)), id_(++captures_made) {
  step_in_capture = this;
}

CapturedStep::~CapturedStep() {
  if (step_in_capture == this) step_in_capture = nullptr;
}

std::shared_ptr<const void> CapturedStep::token_of(const HookOwner& owner) {
  static std::mutex mutex;  // threads may share a model for inference
  const std::lock_guard lock(mutex);
  if (!owner.token_) owner.token_ = std::make_shared<char>();
  return owner.token_;
}

void CapturedStep::note(const TensorImpl& tensor, bool is_new) {
  if (!tensor.storage || !seen_.insert(tensor.storage.get()).second) return;
  memory_.push_back({.storage = tensor.storage,
                     .shape = tensor.shape,
                     .on_host = tensor.device.is_cpu(),
                     .is_new = is_new,
                     .version = tensor.storage->version,
                     .relocations = tensor.storage->relocations});
}

std::string CapturedStep::Memory::change() const {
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

void CapturedStep::count_writes() {
  std::erase_if(memory_, [](const Memory& memory) {
    return memory.is_new && (memory.on_host || memory.storage.expired());
  });
  for (Memory& memory : memory_) {
    // What the step made and someone kept is written again by each replay.
    if (const auto storage = memory.storage.lock())
      memory.writes = storage->version - memory.version + (memory.is_new ? 1 : 0);
  }
}

void CapturedStep::finish() {
  step_in_capture = nullptr;
  index_.clear();
  seen_ = {};
  std::erase_if(hooks_, [](const Entry& entry) { return entry.owner.expired(); });
  for (const Entry& entry : hooks_) entry.hook->finish();
  count_writes();
  try {
    capture_->end();
    capture_->launch();
  } catch (...) {
    for (const Entry& entry : hooks_) entry.hook->undo();
    throw;
  }
  for (const Entry& entry : hooks_) entry.hook->after_launch();
}

std::string CapturedStep::left_open() const {
  // Latest first: an unfinished accumulation window registers after its parameters, and its message is the
  // more useful one, since it is the reason why they still hold gradients.
  for (auto entry = hooks_.rbegin(); entry != hooks_.rend(); ++entry) {
    if (std::string what = entry->hook->left_open(); !what.empty()) return what;
  }
  return {};
}

std::string CapturedStep::change() const {
  for (const Entry& entry : hooks_) {
    if (entry.owner.expired()) return "something that the function uses was moved or destroyed";
    if (std::string what = entry.hook->change(); !what.empty()) return what;
  }
  for (const Memory& memory : memory_) {
    if (std::string what = memory.change(); !what.empty()) return what;
  }
  return {};
}

void CapturedStep::replay() {
  for (const Entry& entry : hooks_) entry.hook->before_replay();
  capture_->launch();
  for (const Memory& memory : memory_) {
    if (memory.writes == 0) continue;
    if (const auto storage = memory.storage.lock()) storage->version += memory.writes;
  }
  for (const Entry& entry : hooks_) entry.hook->after_replay();
  for (const Entry& entry : hooks_) entry.hook->after_launch();
}

void CapturedStep::poll() {
  for (const Entry& entry : hooks_) entry.hook->poll();
}

}  // namespace lockstep::detail
