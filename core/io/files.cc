#include <algorithm>
#include <cstring>
#include <fstream>

#include <fcntl.h>
#include <zlib.h>

#include <lockstep/core/io/file_descriptor.h>
#include <lockstep/core/io/files.h>

namespace lockstep::detail {

bool is_present(const std::filesystem::path& path) {
  std::error_code ignored;
  return exists(symlink_status(path, ignored));
}

std::vector<std::string> list_folder(const std::filesystem::path& folder, std::error_code& error) {
  std::vector<std::string> names;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error))
    names.push_back(entry->path().filename());
  return names;
}

std::error_code sync_folder(const std::filesystem::path& folder) {
  const FileDescriptor opened(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  return !opened || fsync(opened.get()) == 0 || errno == EINVAL ? std::error_code() : last_error();
}

const char* read_in_pieces(const std::filesystem::path& file, uint64_t size,
                           const std::function<void(const char*, size_t)>& take) {
  constexpr uint64_t kPiece = 1 << 18;
  std::ifstream stream(file, std::ios::binary);
  std::vector<char> piece;
  for (uint64_t done = 0; done < size; done += piece.size()) {
    piece.resize(std::min(size - done, kPiece));
    if (!stream.read(piece.data(), std::ssize(piece)))
      return stream.eof() ? "it ends early" : std::strerror(errno);
    take(piece.data(), piece.size());
  }
  return nullptr;
}

void FileDigest::add(const void* data, size_t size) {
  bytes += size;
  crc32 = static_cast<uint32_t>(crc32_z(crc32, static_cast<const Bytef*>(data), size));
}

}  // namespace lockstep::detail
