#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <set>

#include <lockstep/core/io/files.h>
#include <lockstep/kernels/error.h>

namespace lockstep::detail {

/// A save cannot be trusted, so an older one should be tried. The message names the file.
class DamagedSave : public Error {
 public:
  DamagedSave(const std::filesystem::path& file, const std::string& problem)
      : Error("'" + file.string() + "' " + problem) {}
};

/// The table of contents of one save; docs/checkpoints.md has the format. A tensor or module of a model is
/// called "<the model's name>/<its path>".
struct Manifest {
  int64_t world_size = 1;
  int64_t steps = 0;
  std::map<std::string, std::string> objects = {};  ///< the kind of each prepared name
  std::map<std::string, FileDigest> files = {};     ///< by name, without ".safetensors"
  std::map<std::string, std::string> tied = {};     ///< tensors that are stored as another
  std::set<std::string> frozen = {};                ///< modules and parameters
  std::set<std::string> without_grad = {};          ///< parameters after `requires_grad_(false)`
  uint32_t crc32 = 0;                               ///< of all the above; set by `read_manifest`
};

inline constexpr const char* kManifestName = "manifest.json";
inline constexpr const char* kScalerFile = "_scaler";
inline std::string rank_file(int64_t rank) { return "_rank-" + std::to_string(rank); }

void write_manifest(const Manifest& manifest, const std::filesystem::path& save);
/// Throws `DamagedSave`, or a plain `Error` for a newer format.
Manifest read_manifest(const std::filesystem::path& save);

/// Throws `DamagedSave` unless `file` is what it was when it was written.
void verify(const std::filesystem::path& file, const FileDigest& expected);

using FileTime = std::chrono::system_clock::time_point;

/// The same for a whole save. A file that has not changed since the save was `known_intact` is not read.
void verify_save(const std::filesystem::path& save, std::optional<FileTime> known_intact);

}  // namespace lockstep::detail
