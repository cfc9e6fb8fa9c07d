#include <algorithm>

#include <strings.h>

#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/accelerator/prepared.h>

namespace lockstep::detail {
namespace {

constexpr size_t kMaxNameLength = 100;

bool is_alphanumeric(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
}

/// Null for custom state.
const void* address_of(const PreparedObject& object) {
  return std::visit(
      []<class T>(const T& held) -> const void* {
        if constexpr (std::is_pointer_v<T>) return held;
        return nullptr;
      },
      object);
}

const Tensor& sole_value(const StateDict& state, DType dtype, int dim, const char* what) {
  const auto found = state.find("value");
  if (state.size() != 1 || found == state.end() || found->second.dtype() != dtype ||
      found->second.dim() != dim)
    fail("it is ", what, " now, but was saved as something else");
  return found->second;
}

template <class T>
CustomState number_state(T& value, const char* what) {
  return {.save = [&value] { return StateDict{{"value", tensor(value, {.dtype = kDTypeOf<T>})}}; },
          .load =
              [&value, what](const StateDict& state) {
                value = sole_value(state, kDTypeOf<T>, 0, what).template item<T>();
              }};
}

}  // namespace

CustomState state_of_value(int64_t& value) { return number_state(value, "an integer"); }
CustomState state_of_value(double& value) { return number_state(value, "a double"); }

CustomState state_of_value(std::string& value) {
  const auto save = [&value] {
    return StateDict{
        {"value", tensor(std::vector<uint8_t>(value.begin(), value.end()), {.dtype = DType::U8})}};
  };
  const auto load = [&value](const StateDict& state) {
    const auto bytes = sole_value(state, DType::U8, 1, "a string").to_vector<uint8_t>();
    value.assign(bytes.begin(), bytes.end());
  };
  return {save, load};
}

const char* kind_of(const PreparedObject& object) {
  constexpr std::array<const char*, std::variant_size_v<PreparedObject>> kKinds{
      "model", "optimizer", "loader", "tracker", "generator", "tensor", "state"};
  return kKinds[object.index()];
}

bool is_valid_name(const std::string& name) {
  return !name.empty() && name.size() <= kMaxNameLength && is_alphanumeric(name.front()) &&
         std::ranges::all_of(name,
                             [](char c) { return is_alphanumeric(c) || c == '_' || c == '-' || c == '.'; });
}

void check_new(const Prepared& prepared, const std::string& name, const PreparedObject& object) {
  if (!is_valid_name(name)) {
    fail("prepare: '", name, "' cannot name a file of a checkpoint; use up to ", kMaxNameLength,
         " of A-Z, a-z, 0-9, '_', '-' and '.', starting with a letter or a digit");
  }
  for (const auto& [other_name, other] : prepared) {
    // Some file systems ignore case.
    if (strcasecmp(name.c_str(), other_name.c_str()) == 0)
      fail("prepare: the name '", other_name, "' is taken; each object needs its own, as its checkpoint key");
    if (object.index() == other.index() && address_of(object) != nullptr &&
        address_of(object) == address_of(other)) {
      fail("prepare: '", name, "' was already prepared as '", other_name, "'");
    }
  }
}

}  // namespace lockstep::detail
