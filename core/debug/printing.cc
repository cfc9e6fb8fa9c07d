#include <algorithm>
#include <cmath>
#include <iomanip>

#include <lockstep/core/joining.h>
#include <lockstep/core/tensor/modes.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep {
namespace {

using detail::concat;

constexpr int64_t kMostPrinted = 1000;
constexpr int64_t kEdge = 3;  // entries kept at each end of an abbreviated dimension
constexpr size_t kLineWidth = 80;
constexpr std::string_view kOpening = "tensor(";

/// One notation for all values, as in PyTorch.
std::vector<std::string> format_reals(const std::vector<double>& values) {
  double largest = 0;
  double smallest = INFINITY;
  bool whole = true;
  for (const double value : values) {
    if (!std::isfinite(value) || value == 0) continue;
    largest = std::max(largest, std::fabs(value));
    smallest = std::min(smallest, std::fabs(value));
    whole = whole && value == std::floor(value);
  }
  const bool scientific = largest > 1e8 || (!whole && (smallest < 1e-4 || largest / smallest > 1000));
  std::vector<std::string> texts;
  for (const double value : values) {
    if (std::isnan(value)) {
      texts.emplace_back("nan");
    } else if (scientific) {
      texts.push_back(concat(std::scientific, std::setprecision(4), value));
    } else {
      texts.push_back(concat(std::fixed, std::showpoint, std::setprecision(whole ? 0 : 4), value));
    }
  }
  return texts;
}

std::vector<std::string> format_values(const Tensor& x) {
  if (is_floating_point(x.dtype())) return format_reals(x.to_vector<double>());
  std::vector<std::string> texts;
  for (const int64_t value : x.to_vector<int64_t>())
    texts.push_back(x.dtype() != DType::Bool ? concat(value) : value != 0 ? "true" : "false");
  return texts;
}

class Printer {
 public:
  explicit Printer(const Tensor& x) : full_(x.shape()) {
    Tensor shown = x;
    for (int d = 0; x.numel() > kMostPrinted && d < x.dim(); ++d) {
      if (x.size(d) > 2 * kEdge) shown = cat({shown.slice(d, 0, kEdge), shown.slice(d, -kEdge)}, d);
    }
    shown_ = shown.shape();
    texts_ = format_values(shown);
    for (const std::string& text : texts_) width_ = std::max(width_, text.size());
  }

  void print(std::string& out, int dim = 0) {
    if (dim == shown_.size()) {
      const std::string& text = texts_[next_++];
      out.append(width_ - text.size(), ' ').append(text);
      return;
    }
    const size_t indent = kOpening.size() + dim + 1;
    const auto separate = [&] {
      const bool line_is_full = out.size() - (out.rfind('\n') + 1) + width_ + 3 > kLineWidth;
      const int breaks = std::max(shown_.size() - 1 - dim, line_is_full ? 1 : 0);
      out.append(",").append(breaks, '\n').append(breaks > 0 ? indent : 1, ' ');
    };
    out += '[';
    for (int64_t i = 0; i < shown_[dim]; ++i) {
      if (i > 0) separate();
      if (i == kEdge && shown_[dim] != full_[dim]) {
        out += "...";
        separate();
      }
      print(out, dim + 1);
    }
    out += ']';
  }

 private:
  Shape full_;
  Shape shown_;
  std::vector<std::string> texts_;
  size_t width_ = 0;
  size_t next_ = 0;
};

}  // namespace

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  if (!tensor.defined()) return out << "tensor(undefined)";
  const auto modes = detail::plain_modes();
  std::string text(kOpening);
  if (tensor.numel() == 0) {
    text += "[]";
  } else {
    Printer(tensor).print(text);
  }
  if (tensor.numel() == 0 || tensor.numel() > kMostPrinted) text += concat(", shape=", tensor.shape());
  if (tensor.dtype() != DType::F32) text += concat(", dtype=", tensor.dtype());
  if (tensor.device() != Device()) text += concat(", device=", tensor.device());
  if (tensor.requires_grad()) text += ", requires_grad=true";
  return out << text << ')';
}

}  // namespace lockstep
