#include <algorithm>
#include <charconv>

#include <lockstep/core/io/files.h>
#include <lockstep/core/io/previous.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

constexpr std::string_view kPrevious = "previous-";

std::string previous_name(int64_t number) { return std::string(kPrevious) + std::to_string(number); }

/// Largest first.
std::vector<int> previous_numbers(const std::filesystem::path& folder) {
  std::vector<int> numbers;
  std::error_code ignored;
  for (const std::string& name : list_folder(folder, ignored)) {
    if (!name.starts_with(kPrevious)) continue;
    int number = 0;
    std::from_chars(name.data() + kPrevious.size(), name.data() + name.size(), number);
    if (number > 0 && name == previous_name(number)) numbers.push_back(number);
  }
  std::ranges::sort(numbers, std::greater());
  return numbers;
}

}  // namespace

std::vector<std::filesystem::path> previous_folders(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> folders;
  for (const int number : previous_numbers(folder)) folders.push_back(folder / previous_name(number));
  return folders;
}

std::filesystem::path move_to_previous(const char* op, const std::filesystem::path& folder,
                                       const std::vector<std::string>& names,
                                       const std::function<bool(const std::string&)>& is_of_this_kind) {
  std::error_code error;
  const std::vector<int> numbers = previous_numbers(folder);
  const auto last = std::ranges::find_if(numbers, [&](int number) {
    return std::ranges::any_of(list_folder(folder / previous_name(number), error), is_of_this_kind);
  });
  int64_t number = last == numbers.end() ? 1 : int64_t{*last} + 1;
  const auto is_taken = [&](const std::string& name) {
    return is_present(folder / previous_name(number) / name);
  };
  while (std::ranges::any_of(names, is_taken)) ++number;

  std::filesystem::path target = folder / previous_name(number);
  create_directory(target, error);
  if (error) fail(op, ": cannot write '", target.string(), "': ", error.message());
  for (const std::string& name : names) move_file(op, folder / name, target / name);
  return target;
}

void move_file(const char* op, const std::filesystem::path& from, const std::filesystem::path& to) {
  std::error_code error;
  rename(from, to, error);
  if (error) fail(op, ": cannot move '", from.string(), "' to '", to.string(), "': ", error.message());
}

}  // namespace lockstep::detail
