#include <algorithm>
#include <sstream>

#include <lockstep/data/loading/loader.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/accelerator/loader_positions.h>

namespace lockstep::detail {

std::string LoaderPositions::describe(const Prepared& prepared) const {
  std::string lines;
  for_each_prepared<data::DataLoader>(prepared, [&](const std::string& name, const auto& loader) {
    const auto before = batches_at_step_.find(name);
    if (is_sharded(loader) && batches_taken(loader) > (before == batches_at_step_.end() ? 0 : before->second))
      lines += concat(name, ' ', describe_position(loader), '\n');
  });
  return lines;
}

void LoaderPositions::note_step(const Prepared& prepared) {
  for_each_prepared<data::DataLoader>(prepared, [&](const std::string& name, const auto& loader) {
    batches_at_step_[name] = batches_taken(loader);
  });
}

void LoaderPositions::compare(const Answers& answers) {
  if (answers.size() == 1) return;
  std::map<std::string, std::vector<std::string>> positions;
  for (const Answer& answer : answers) {
    std::istringstream lines(answer.payload);
    for (std::string name, position; lines >> name >> std::ws && std::getline(lines, position);)
      positions[name].push_back(position);
  }
  for (const auto& [name, all] : positions) {
    const auto other =
        std::ranges::find_if(all, [&first = all.front()](const std::string& at) { return at != first; });
    if (all.size() < answers.size() || other == all.end()) continue;
    throw dist::MismatchError(
        concat("step: the loader '", name, "' is at ", all.front(), " on rank 0 but at ", *other, " on rank ",
               answers[other - all.begin()].rank,
               ", so samples would be repeated or lost; take the same batches on all "
               "ranks, and give a rank that works alone a loader with {.sharded = false}"));
  }
}

}  // namespace lockstep::detail
