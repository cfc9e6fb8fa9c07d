#include "common/outputs.h"

#include <iostream>

namespace samples {

void keep_earlier_outputs(const std::filesystem::path& folder, const std::vector<std::string>& names) {
  std::filesystem::path target;
  for (int number = 1; target.empty() || exists(target); ++number)
    target = folder / ("previous-" + std::to_string(number));
  for (const std::string& name : names) {
    if (!is_regular_file(folder / name)) continue;
    create_directory(target);
    rename(folder / name, target / name);
    std::cerr << "Moved an earlier run's " + name + " to " + target.string() + '\n';
  }
}

}  // namespace samples
