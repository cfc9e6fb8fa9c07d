#pragma once

#include <filesystem>
#include <functional>

#include <lockstep/core/io/placeholders.h>

namespace lockstep::detail {

/// An open safetensors file whose header has been checked, for reading its tensors one at a time.
class SafetensorsFile {
 public:
  struct Entry {
    std::string name;
    DType dtype;
    Shape shape;
    uint64_t begin;  ///< counted from the end of the header
    uint64_t end;
  };

  explicit SafetensorsFile(const std::filesystem::path& path);
  ~SafetensorsFile();

  /// In the order of their bytes.
  const std::vector<Entry>& entries() const;
  /// A CPU tensor of `shape`, from the entry's elements that start at number `first`.
  Tensor read(const Entry& entry, const Shape& shape, int64_t first = 0);

 private:
  class Reader;
  std::unique_ptr<Reader> reader_;
};

using ByteObserver = std::function<void(const void* bytes, size_t size)>;

/// `save_safetensors`, which holds one tensor on the host at a time. `op` starts its errors, and `observe`,
/// if set, sees all the file's bytes in order.
void write_safetensors(const char* op, const StateDict& tensors, const std::filesystem::path& path,
                       const std::map<std::string, std::string>& metadata, const ByteObserver& observe,
                       const Placeholders& placeholders = {});

}  // namespace lockstep::detail
