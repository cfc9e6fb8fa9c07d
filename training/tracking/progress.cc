#include <algorithm>
#include <cmath>
#include <iomanip>

#include <sys/ioctl.h>
#include <unistd.h>

#include <lockstep/kernels/runtime/environment.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/progress.h>
#include <lockstep/training/tracking/log_text.h>

namespace lockstep::training {
namespace {

using namespace detail;

bool can_redraw(std::FILE* file) {
  return file != nullptr && isatty(fileno(file)) != 0 && environment_variable("TERM") != "dumb";
}

/// One less than the terminal has, because writing to the last column may wrap.
int usable_columns(std::FILE* file) {
  winsize size = {};
  return (ioctl(fileno(file), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80) - 1;
}

std::string cut_to(std::string text, int columns) {
  for (size_t i = 0; i < text.size(); ++i) {
    if (starts_character(text[i]) && columns-- == 0) text.resize(i);
  }
  return text;
}

/// Three significant digits, but all digits of a count or a loss scale.
std::string format_number(double value) {
  if (std::isnan(value)) return "nan";
  if (std::abs(value) >= 100 && std::abs(value) < 1e10) return concat(std::llround(value));
  return concat(std::setprecision(3), value);
}

std::string format_time(double seconds) {
  const int64_t whole = std::llround(std::min(seconds, 1e15));
  return concat(whole >= 3600 ? concat(whole / 3600, ':') : "", std::setfill('0'), std::setw(2),
                whole / 60 % 60, ':', std::setw(2), whole % 60);
}

std::string format_pace(int64_t count, int64_t total, double seconds) {
  if (count == 0 || seconds <= 0) return "? it/s";
  const double rate = static_cast<double>(count) / seconds;
  const std::string speed = rate >= 1 ? format_number(rate) + " it/s" : format_number(1 / rate) + " s/it";
  if (count >= total) return concat(speed, ", took ", format_time(seconds));
  return concat(speed, ", ", format_time(static_cast<double>(total - count) / rate), " left");
}

/// The bar takes the room that the text leaves, and is the first thing to go.
std::string fit(const std::string& head, const std::string& tail, double fraction, int columns) {
  const int width = std::min(30, columns - count_columns(head) - count_columns(tail) - 4);
  if (width < 4) return cut_to(concat(head, ' ', tail), columns);
  std::string bar(static_cast<size_t>(fraction * width), '#');
  bar.resize(width, '.');
  return concat(head, " [", bar, "] ", tail);
}

}  // namespace

ProgressBar::ProgressBar(int64_t total, const ProgressBarOptions& options)
    : total_(total), options_(options), terminal_(can_redraw(options.file)) {
  if (total < 0) detail::fail("ProgressBar: the total must not be negative, but is ", total);
  options_.min_interval = options.min_interval.value_or(terminal_ ? 0.1 : 5);
  if (std::isnan(*options_.min_interval) || *options_.min_interval < 0) {
    detail::fail("ProgressBar: min_interval must be 0 or more seconds, but is ", *options_.min_interval);
  }
}

ProgressBar::~ProgressBar() { end_line(); }

void ProgressBar::set_postfix(std::vector<std::pair<std::string, TensorOrScalar>> values) {
  for (auto& [name, value] : values) {
    if (value.is_scalar()) continue;
    if (!value.defined() || value.tensor().numel() != 1) {
      detail::fail("set_postfix: '", name, "' must be a number or a tensor of one element, but is ",
                   value.defined() ? concat(value.tensor().shape()) : "undefined");
    }
    value = value.tensor().detach();
  }
  values_ = std::move(values);
  stale_ = true;
}

void ProgressBar::update(int64_t n) {
  if (n < 0 || n > INT64_MAX - count_) detail::fail("ProgressBar: cannot advance by ", n, " from ", count_);
  const bool finishes = count_ < total_ && count_ + n >= total_;
  count_ += n;
  stale_ = true;
  if (finishes) {
    close();
  } else if (!drawn_ || Clock::now() - *drawn_ >= std::chrono::duration<double>(*options_.min_interval)) {
    draw();
  }
}

void ProgressBar::close() {
  if (stale_) draw();
  end_line();
}

void ProgressBar::draw() {
  if (options_.file == nullptr) return;
  // The values come first: reading them waits for a GPU, and the rate must count that time.
  std::string values;
  for (const auto& [name, value] : values_) {
    values += concat(values.empty() ? ", " : " ", name, '=',
                     format_number(value.is_scalar() ? value.real() : value.tensor().item()));
  }
  drawn_ = Clock::now();
  stale_ = false;
  const std::string head = concat(options_.desc, options_.desc.empty() ? "" : ": ", count_, '/', total_);
  const std::string tail =
      format_pace(count_, total_, std::chrono::duration<double>(*drawn_ - start_).count()) + values;
  const double fraction = count_ >= total_ ? 1 : static_cast<double>(count_) / static_cast<double>(total_);
  const std::string line =
      terminal_ ? concat('\r', fit(head, tail, fraction, usable_columns(options_.file)), "\033[K")
                : concat(head, ", ", tail, '\n');
  // A display that cannot be written is no reason to stop training.
  std::fputs(line.c_str(), options_.file);
  std::fflush(options_.file);
  line_open_ = terminal_;
}

void ProgressBar::end_line() {
  if (!std::exchange(line_open_, false)) return;
  std::fputc('\n', options_.file);
  std::fflush(options_.file);
}

}  // namespace lockstep::training
