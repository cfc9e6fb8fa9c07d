#pragma once

#include <filesystem>
#include <functional>

#include <lockstep/core/tensor.h>

namespace lockstep::detail {

using ByteObserver = std::function<void(const void* bytes, size_t size)>;

/// `save_safetensors`, which holds one tensor on the host at a time. `op` starts its errors, and `observe`,
/// if set, sees all the file's bytes in order.
void write_safetensors(const char* op, const StateDict& tensors, const std::filesystem::path& path,
                       const std::map<std::string, std::string>& metadata, const ByteObserver& observe);

}  // namespace lockstep::detail
