#pragma once

#include <nlohmann/json.hpp>

#include <lockstep/hub.h>

#include "data/file_test.h"
#include "support/ranks.h"

namespace lockstep::test {

/// What reference/generate_hub.py writes.
inline std::filesystem::path hub_reference(const std::string& name) {
  return LOCKSTEP_TEST_DIR "/reference/hub/" + name;
}

/// A fresh copy of a folder, to be changed.
inline std::filesystem::path fresh_copy(const std::filesystem::path& source) {
  std::filesystem::path folder = shared_folder() / source.filename();
  remove_all(folder);
  copy(source, folder);
  return folder;
}

/// `changes` is a JSON merge patch, in which null removes an entry.
inline void patch_json(const std::filesystem::path& file, const std::string& changes) {
  auto content = nlohmann::json::parse(read_file(file));
  content.merge_patch(nlohmann::json::parse(changes));
  write_file(file, content.dump());
}

}  // namespace lockstep::test
