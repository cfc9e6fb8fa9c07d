// Each dimension gets a label: its letter, or under "..." a digit that counts from the right. Two operands
// become [shared and kept, own, summed] and [shared and kept, summed, own], which is a batched product.

#include <algorithm>
#include <cctype>
#include <map>

#include <lockstep/core/elementwise.h>
#include <lockstep/core/matmul.h>
#include <lockstep/core/tensor/checks.h>

namespace lockstep {

using namespace detail;

namespace {

bool has_label(const std::string& labels, char label) { return labels.find(label) != std::string::npos; }

std::string labels_where(std::string labels, const std::string& others, bool are_in_them) {
  std::erase_if(labels, [&](char label) { return has_label(others, label) != are_in_them; });
  return labels;
}

struct Labelled {
  Tensor tensor;
  std::string labels;

  int dim_of(char label) const { return static_cast<int>(labels.find(label)); }

  Shape sizes_of(const std::string& some) const {
    Shape sizes;
    for (const char label : some) sizes.push_back(tensor.size(dim_of(label)));
    return sizes;
  }

  Tensor in_order(const std::string& order) const {
    Dims dims;
    for (const char label : order) dims.push_back(dim_of(label));
    return tensor.permute(dims);
  }

  void take_diagonals() {
    for (size_t at = 0; at < labels.size();) {
      const size_t again = labels.find(labels[at], at + 1);
      if (again == std::string::npos) {
        ++at;
        continue;
      }
      Dims dims;
      for (int d = 0; d < tensor.dim(); ++d) {
        if (std::cmp_not_equal(d, at) && std::cmp_not_equal(d, again)) dims.push_back(d);
      }
      dims = join(dims, {static_cast<int64_t>(at), static_cast<int64_t>(again)});
      tensor =
          tensor.permute(dims).flatten(-2).slice(-1, 0, INT64_MAX, tensor.size(static_cast<int>(at)) + 1);
      labels.push_back(labels[at]);
      labels.erase(again, 1).erase(at, 1);
    }
  }

  void sum_all_but(const std::string& needed) {
    Dims dims;
    for (const char label : labels_where(labels, needed, false)) dims.push_back(dim_of(label));
    if (!dims.empty())
      tensor = tensor.sum(dims).to(is_floating_point(tensor.dtype()) ? tensor.dtype() : DType::I64);
    labels = labels_where(labels, needed, true);
  }
};

Labelled contract(Labelled a, Labelled b, const std::string& needed) {
  a.sum_all_but(needed + b.labels);
  b.sum_all_but(needed + a.labels);
  const std::string shared = labels_where(a.labels, b.labels, true);
  const std::string batch = labels_where(shared, needed, true);
  const std::string summed = labels_where(shared, needed, false);
  const std::string rows = labels_where(a.labels, shared, false);
  const std::string columns = labels_where(b.labels, shared, false);
  const auto as_matrices = [&](const Labelled& x, const std::string& down, const std::string& across) {
    return x.in_order(batch + down + across)
        .reshape({x.sizes_of(batch).numel(), x.sizes_of(down).numel(), x.sizes_of(across).numel()});
  };
  const Tensor left = as_matrices(a, rows, summed);
  const Tensor right = as_matrices(b, summed, columns);
  if (batch.size() + rows.size() + columns.size() > Shape::kMaxRank)
    fail("einsum: a product would have more than ", Shape::kMaxRank,
         " dimensions; list the operands in another order");
  return {(summed.empty() ? left * right : matmul(left, right))
              .view(join(a.sizes_of(batch + rows), b.sizes_of(columns))),
          batch + rows + columns};
}

class Equation {
 public:
  Equation(const std::string& text, const std::vector<Tensor>& tensors) : text_(text) {
    std::string bare = text;
    std::erase(bare, ' ');
    const size_t arrow = bare.find("->");
    const std::string terms = bare.substr(0, arrow) + ',';
    if (std::ranges::count(terms, ',') != std::ssize(tensors))
      refuse("has ", std::ranges::count(terms, ','), " operands, but ", tensors.size(), " were given");
    size_t start = 0;
    for (const Tensor& tensor : tensors) {
      add(terms.substr(start, terms.find(',', start) - start), tensor);
      start = terms.find(',', start) + 1;
    }
    arrow == std::string::npos ? infer_result() : read_result(bare.substr(arrow + 2));
    // A size of 1 that broadcasts is as good as no dimension.
    for (Labelled& operand : operands) {
      for (int d = operand.tensor.dim() - 1; d >= 0; --d) {
        if (operand.tensor.size(d) == sizes_[operand.labels[d]]) continue;
        operand.tensor = operand.tensor.squeeze(d);
        operand.labels.erase(d, 1);
      }
    }
  }

  std::vector<Labelled> operands;
  std::string result;

 private:
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail("einsum: '", text_, "' ", parts...);
  }

  /// With `unnamed` digits in place of "...".
  std::string labels_of(std::string term, int64_t unnamed) const {
    const size_t dots = term.find("...");
    if (dots != std::string::npos) term.erase(dots, 3);
    if (!std::ranges::all_of(term, [](unsigned char c) { return c < 128 && std::isalpha(c) != 0; }))
      refuse("may have only letters and one '...' in each term");
    for (int64_t i = 0; dots != std::string::npos && i < unnamed; ++i)
      term.insert(dots, 1, static_cast<char>('0' + i));
    return term;
  }

  void add(const std::string& term, const Tensor& tensor) {
    const int64_t unnamed = tensor.dim() - std::ssize(labels_of(term, 0));
    Labelled operand{tensor, labels_of(term, unnamed)};
    if (std::ssize(operand.labels) != tensor.dim())
      refuse("has the term '", term, "' for a tensor of ", tensor.shape());
    if (!operands.empty()) check_same_device("einsum", operands.front().tensor, tensor);
    unnamed_ = std::max(unnamed_, unnamed);
    for (int d = 0; d < tensor.dim(); ++d) {
      const char label = operand.labels[d];
      int64_t& size = sizes_.try_emplace(label, 1).first->second;
      if (size == 1) size = tensor.size(d);
      if ((tensor.size(d) != size && tensor.size(d) != 1) ||
          tensor.size(d) != tensor.size(operand.dim_of(label)))
        refuse("gives dimension ", d, " of ", tensor.shape(), " a label that has another size elsewhere");
      ++uses_[label];
    }
    operand.take_diagonals();
    operands.push_back(std::move(operand));
  }

  void infer_result() {
    result = labels_of("...", unnamed_);
    for (const auto& [label, uses] : uses_) {
      if (uses == 1 && label > '9') result += label;
    }
  }

  void read_result(const std::string& term) {
    result = labels_of(term, unnamed_);
    for (const char label : result) {
      if (!uses_.contains(label) || std::ranges::count(result, label) > 1)
        refuse("has '", label, "' in its result twice, or in no operand");
    }
  }

  std::string text_;
  std::map<char, int64_t> sizes_;
  std::map<char, int> uses_;
  int64_t unnamed_ = 0;
};

}  // namespace

Tensor einsum(const std::string& equation, const std::vector<Tensor>& operands) {
  const Equation parsed(equation, operands);
  Labelled product = parsed.operands.front();
  for (size_t i = 1; i < operands.size(); ++i) {
    std::string needed = parsed.result;
    for (size_t later = i + 1; later < operands.size(); ++later) needed += parsed.operands[later].labels;
    product = contract(product, parsed.operands[i], needed);
  }
  product.sum_all_but(parsed.result);
  return product.in_order(parsed.result);
}

}  // namespace lockstep
