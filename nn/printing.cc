#include <cstdlib>
#include <ostream>

#include <cxxabi.h>

#include <lockstep/nn/module.h>

namespace lockstep::nn {
namespace {

/// Without namespaces or template arguments.
std::string class_name(const Module& module) {
  const std::unique_ptr<char, void (*)(void*)> full(
      abi::__cxa_demangle(typeid(module).name(), nullptr, nullptr, nullptr), std::free);
  std::string name;
  int depth = 0;
  for (const char c : std::string(full ? full.get() : "Module")) {
    depth += c == '<' ? 1 : 0;
    if (depth == 0) name += c;
    if (depth == 0 && c == ':') name.clear();
    depth -= c == '>' ? 1 : 0;
  }
  return name;
}

std::string with_commas(int64_t count) {
  std::string digits = std::to_string(count);
  for (int64_t at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, 1, ',');
  return digits;
}

}  // namespace

void Module::print_module_tree(std::ostream& out, int depth) const {
  out << class_name(*this);
  const char* separator = "(";
  for (const Entry& entry : entries_) {
    if (entry.trainable && entry.tensor.defined())
      out << std::exchange(separator, ", ") << entry.name << ' ' << entry.tensor.shape();
  }
  if (*separator != '(') out << ')';
  int64_t all = 0;
  int64_t frozen = 0;
  for (const auto& [name, parameter] : named_parameters()) {
    all += parameter.numel();
    frozen += parameter.requires_grad() ? 0 : parameter.numel();
  }
  if (all > 0) out << ", " << with_commas(all) << " parameters";
  if (frozen > 0) out << ", " << with_commas(frozen) << " frozen";
  for (const auto& [name, child] : children_) {
    out << '\n' << std::string(2 * static_cast<size_t>(depth + 1), ' ') << name << ": ";
    child->print_module_tree(out, depth + 1);
  }
}

std::ostream& operator<<(std::ostream& out, const Module& module) {
  module.print_module_tree(out, 0);
  return out;
}

}  // namespace lockstep::nn
