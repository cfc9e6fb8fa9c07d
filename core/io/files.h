#pragma once

// What saves, logs and sweeps all need of the file system. Nothing here throws for a failed system call:
// each caller words its own error.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace lockstep::detail {

/// Whether anything has this name, even a symbolic link that leads nowhere.
bool is_present(const std::filesystem::path& path);

/// The names in `folder`, in no particular order. After an error, those that were read before it.
std::vector<std::string> list_folder(const std::filesystem::path& folder, std::error_code& error);

/// Waits until the names in `folder` are on disk: syncing a new or renamed file does not cover its name.
/// A folder that cannot be opened, or whose file system cannot sync folders, is no error.
std::error_code sync_folder(const std::filesystem::path& folder);

/// Passes the first `size` bytes of `file` to `take`, a piece at a time. Returns why it could not, or null.
const char* read_in_pieces(const std::filesystem::path& file, uint64_t size,
                           const std::function<void(const char*, size_t)>& take);

/// The length and zlib's CRC-32 of the bytes added so far, by which a file is recognised later.
struct FileDigest {
  uint64_t bytes = 0;
  uint32_t crc32 = 0;

  void add(const void* data, size_t size);
};

}  // namespace lockstep::detail
