#include <array>
#include <iostream>

#include <poll.h>
#include <sys/socket.h>

#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/tracking/wandb_link.h>
#include <lockstep/training/tracking/wandb_script.h>

namespace lockstep::detail {
namespace {

constexpr size_t kMaxBacklogBytes = size_t{64} << 20;
/// What is still sent when time runs out: about 100 records of numbers.
constexpr size_t kLastBacklogBytes = size_t{16} << 10;
constexpr size_t kMaxAnswerBytes = 2000;
/// How soon the thread notices a new backlog or a deadline.
constexpr int kTickMilliseconds = 50;

/// The command line only fetches the script from the socket, so that `ps` stays readable. It first takes the
/// current folder off the module path, where W&B's own `wandb/` folder would pass for the package.
ChildProcess start_python(const std::filesystem::path& python) {
  const std::string loader =
      "import sys; sys.path[:] = filter(None, sys.path); import socket; "
      "exec(socket.fromfd(0, socket.AF_UNIX, socket.SOCK_STREAM).recv(" +
      std::to_string(kWandbScript.size()) + ", socket.MSG_WAITALL))";
  try {
    return ChildProcess({python.string(), "-c", loader, "lockstep-wandb"});
  } catch (const std::system_error& error) {
    fail("WandbTracker: cannot run '", python.string(), "': ", error.code().message(),
         "; install Python 3 with the wandb package, and put it in the PATH or in the option python");
  }
}

void say_of_wandb(const std::string& text) { std::cerr << "lockstep: " + text + "\n"; }

}  // namespace

WandbLink::WandbLink(const training::WandbOptions& options, const std::string& start_message)
    : finish_timeout_(options.finish_timeout), child_(start_python(options.python)) {
  enqueue(std::string(kWandbScript) + start_message);
  const Deadline deadline = after(options.start_timeout);
  bool is_open = true;
  while (is_open && phase_ == Phase::Starting && Clock::now() < deadline) is_open = exchange();
  if (phase_ != Phase::Starting) {
    thread_ = std::thread([this] { serve(); });
    return;
  }
  if (!failure_.empty()) fail("WandbTracker: ", failure_);
  if (!is_open)
    fail("WandbTracker: '", options.python.string(), "' ", child_.end(), " at its start; is it Python 3?");
  fail("WandbTracker: W&B was not ready after ", options.start_timeout.count(),
       " s; check the network, set WANDB_MODE=offline, or raise start_timeout");
}

WandbLink::~WandbLink() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    finish_due_ = Clock::now();
  }
  thread_.join();
}

void WandbLink::send(std::string record) {
  const std::lock_guard lock(mutex_);
  ++logged_;
  if (child_is_gone_) return;
  if (backlog_bytes_ + record.size() > kMaxBacklogBytes) {
    say_once(said_behind_, concat("more than ", kMaxBacklogBytes >> 20,
                                  " MiB would be waiting for W&B, so records are dropped"));
    if (!make_room(record.size())) return;
  }
  if (unanswered_++ == 0) answer_due_ = after(finish_timeout_);
  enqueue(std::move(record));
}

int64_t WandbLink::finish(std::string finish_message) {
  {
    const std::lock_guard lock(mutex_);
    // Half of the time is kept for the upload, so that a long backlog cannot leave the run unfinished.
    backlog_due_ = after(finish_timeout_ / 2);
    finish_due_ = after(finish_timeout_);
    if (!child_is_gone_) enqueue(std::move(finish_message));
  }
  thread_.join();
  const int64_t lost = logged_ - taken_;
  if (lost > 0) say_of_wandb(concat(lost, " of ", logged_, " records did not reach W&B"));
  return lost;
}

void WandbLink::serve() {
  bool is_late = false;
  while (!is_late && exchange()) {
    const std::lock_guard lock(mutex_);
    const Deadline now = Clock::now();
    is_late = now >= finish_due_;
    if (now >= backlog_due_) {
      keep_only_last_records();
    } else if (unanswered_ > 0 && now >= answer_due_) {
      say_once(said_behind_, concat("W&B has taken no record for ", finish_timeout_.count(), " s"));
    }
  }
  // Without the lock, since waiting for a process to die takes time.
  const std::string ending = child_.end();
  const std::lock_guard lock(mutex_);
  child_is_gone_ = true;
  backlog_.clear();
  if (phase_ == Phase::Finished) return;
  if (is_late) {
    say_of_wandb(concat("W&B did not finish the run within ", finish_timeout_.count(),
                        " s; `wandb sync` can upload what it stored"));
  } else {
    say_of_wandb(concat("W&B's process ", failure_.empty() ? ending : "gave up: " + failure_,
                        "; the program goes on without it"));
  }
}

bool WandbLink::exchange() {
  std::unique_lock lock(mutex_);
  pollfd interest{child_.socket(), static_cast<short>(backlog_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
  lock.unlock();
  poll(&interest, 1, kTickMilliseconds);
  lock.lock();
  send_backlog();
  return read_answers();
}

void WandbLink::enqueue(std::string message) {
  backlog_bytes_ += message.size();
  backlog_.push_back(std::move(message));
  if (backlog_.size() == 1) send_backlog();
  // Spare capacity could double the backlog's memory.
  if (!backlog_.empty()) backlog_.back().shrink_to_fit();
}

void WandbLink::send_backlog() {
  while (!backlog_.empty()) {
    const std::string_view rest = std::string_view(backlog_.front()).substr(sent_of_first_);
    const ssize_t sent = ::send(child_.socket(), rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    // The socket is full, or the child is gone, which `read_answers` finds out.
    if (sent <= 0) return;
    sent_of_first_ += static_cast<size_t>(sent);
    if (sent_of_first_ < backlog_.front().size()) return;
    backlog_bytes_ -= std::exchange(sent_of_first_, 0);
    backlog_.pop_front();
  }
}

bool WandbLink::read_answers() {
  std::array<char, 4096> bytes{};
  const ssize_t size = recv(child_.socket(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (size <= 0) return size < 0 && (errno == EAGAIN || errno == EINTR);
  for (const char byte : std::string_view(bytes.data(), static_cast<size_t>(size))) {
    if (byte == '\n') {
      take_answer(std::exchange(partial_answer_, {}));
    } else if (partial_answer_.size() < kMaxAnswerBytes) {
      partial_answer_ += byte;
    }
  }
  return true;
}

void WandbLink::take_answer(const std::string& answer) {
  const size_t space = answer.find(' ');
  const std::string word = answer.substr(0, space);
  const std::string reason = space == std::string::npos ? "" : answer.substr(space + 1);
  if (word == "ready") phase_ = Phase::Running;
  if (word == "finished") phase_ = Phase::Finished;
  if (word == "failed") failure_ = reason;
  if (word == "refused") say_once(said_refused_, "W&B refused a record: " + reason);
  if (word == "ok") ++taken_;
  if (word == "ok" || word == "refused") {
    --unanswered_;
    answer_due_ = after(finish_timeout_);
  }
}

bool WandbLink::make_room(size_t bytes) {
  const int half_sent = sent_of_first_ > 0 ? 1 : 0;
  if (bytes + (half_sent > 0 ? backlog_.front().size() : 0) > kMaxBacklogBytes) return false;
  while (backlog_bytes_ + bytes > kMaxBacklogBytes) {
    backlog_bytes_ -= backlog_[half_sent].size();
    backlog_.erase(backlog_.begin() + half_sent);
    --unanswered_;
  }
  return true;
}

void WandbLink::keep_only_last_records() {
  std::deque<std::string> kept;
  backlog_bytes_ = 0;
  for (; !backlog_.empty(); backlog_.pop_back()) {
    const bool finishes_run = kept.empty();
    const bool is_half_sent = backlog_.size() == 1 && sent_of_first_ > 0;
    if (finishes_run || is_half_sent || backlog_bytes_ + backlog_.back().size() <= kLastBacklogBytes) {
      backlog_bytes_ += backlog_.back().size();
      kept.push_front(std::move(backlog_.back()));
    }
  }
  backlog_ = std::move(kept);
}

void WandbLink::say_once(bool& said, const std::string& trouble) {
  if (!std::exchange(said, true)) say_of_wandb(trouble + "; the program goes on, and counts what is lost");
}

}  // namespace lockstep::detail
