#include <sys/stat.h>

#include <lockstep/core/io/atomic_file.h>
#include <lockstep/core/io/json_screen.h>
#include <lockstep/training/accelerator/prepared.h>
#include <lockstep/training/saves/manifest.h>

namespace lockstep::detail {
namespace {

using Json = nlohmann::json;

constexpr const char* kFormat = "lockstep-checkpoint";
constexpr uint64_t kVersion = 1;
constexpr uint64_t kMaxManifestSize = 16 << 20;
constexpr const char* kExtension = ".safetensors";

/// Over the compact form with sorted keys, so that white space and line endings do not matter.
uint32_t checksum_of(const Json& content) {
  const std::string text = content.dump();
  FileDigest digest;
  digest.add(text.data(), text.size());
  return digest.crc32;
}

uint64_t size_of(const std::filesystem::path& file) {
  std::error_code error;
  const std::filesystem::file_status kind = status(file, error);
  if (kind.type() == std::filesystem::file_type::not_found) throw DamagedSave(file, "is missing");
  if (!error && !is_regular_file(kind)) throw DamagedSave(file, "is not a regular file");
  const uint64_t size = error ? 0 : file_size(file, error);
  if (error) throw DamagedSave(file, "cannot be read: " + error.message());
  return size;
}

void read_or_throw(const std::filesystem::path& file, uint64_t size,
                   const std::function<void(const char*, size_t)>& take) {
  if (const char* problem = read_in_pieces(file, size, take))
    throw DamagedSave(file, concat("cannot be read: ", problem));
}

Json parse(const std::filesystem::path& file) {
  const uint64_t size = size_of(file);
  if (size > kMaxManifestSize)
    throw DamagedSave(file, concat("has ", size, " bytes, and the limit is ", kMaxManifestSize));
  std::string text;
  read_or_throw(file, size, [&](const char* bytes, size_t count) { text.append(bytes, count); });
  JsonScreen screen;
  if (!Json::sax_parse(text, &screen)) throw DamagedSave(file, screen.problem());
  return Json::parse(text);
}

/// The version comes before the checksum, which a later format may define differently.
void check_envelope(const std::filesystem::path& file, Json& content) {
  if (!content.is_object() || content["format"] != kFormat)
    throw DamagedSave(file, "is not the manifest of a Lockstep checkpoint");
  const Json version = content["version"];
  if (!version.is_number_unsigned() || version == 0) throw DamagedSave(file, "has no valid format version");
  if (version.get<uint64_t>() > kVersion) {
    fail("load_state: '", file.string(), "' has format version ", version.get<uint64_t>(),
         ", and this Lockstep reads up to version ", kVersion, "; use a newer release");
  }
  const Json checksum = content["crc32"];
  content.erase("crc32");
  if (checksum != checksum_of(content)) throw DamagedSave(file, "does not match its own checksum");
}

Manifest manifest_from(const std::filesystem::path& file, const Json& content) {
  const auto number = [&](const Json& object, const char* key, uint64_t least, uint64_t most) {
    const Json& value = object.at(key);
    if (!value.is_number_unsigned() || value.get<uint64_t>() < least || value.get<uint64_t>() > most)
      throw DamagedSave(file, concat("has an invalid ", key));
    return value.get<int64_t>();
  };
  Manifest manifest{.world_size = number(content, "world_size", 1, INT32_MAX),
                    .steps = number(content, "steps", 0, INT64_MAX / 2),
                    .crc32 = checksum_of(content)};
  content.at("objects").get_to(manifest.objects);
  content.at("tied").get_to(manifest.tied);
  content.at("frozen").get_to(manifest.frozen);
  content.at("without_grad").get_to(manifest.without_grad);

  // Files are only ever opened under names made here, never under those that the manifest lists.
  const auto add_file = [&](const std::string& name) {
    const Json& entry = content.at("files").at(name + kExtension);
    manifest.files[name] = {.bytes = static_cast<uint64_t>(number(entry, "bytes", 0, INT64_MAX)),
                            .crc32 = static_cast<uint32_t>(number(entry, "crc32", 0, UINT32_MAX))};
  };
  for (const auto& [name, kind] : manifest.objects) {
    if (!is_valid_name(name)) throw DamagedSave(file, concat("has the invalid name ", Json(name).dump()));
    if (kind == "tracker" && !content.at("files").contains(name + kExtension)) continue;  // in rank 0's file
    if (kind != "generator") add_file(name);
  }
  add_file(kScalerFile);
  for (int64_t rank = 0; rank < manifest.world_size; ++rank) add_file(rank_file(rank));
  return manifest;
}

}  // namespace

void write_manifest(const Manifest& manifest, const std::filesystem::path& save) {
  Json content = {{"format", kFormat},           {"version", kVersion},
                  {"steps", manifest.steps},     {"world_size", manifest.world_size},
                  {"objects", manifest.objects}, {"tied", manifest.tied},
                  {"frozen", manifest.frozen},   {"without_grad", manifest.without_grad}};
  for (const auto& [name, digest] : manifest.files)
    content["files"][name + kExtension] = {{"bytes", digest.bytes}, {"crc32", digest.crc32}};
  std::string text;
  try {
    const uint32_t checksum = checksum_of(content);
    content["crc32"] = checksum;
    text = content.dump(2) + '\n';
  } catch (const Json::type_error&) {
    fail("save_state: the name of a module or parameter is not valid UTF-8");
  }
  if (text.size() > kMaxManifestSize)
    fail("save_state: the manifest would have ", text.size(), " bytes, and the limit is ", kMaxManifestSize);
  write_atomically("save_state", save / kManifestName, text);
}

Manifest read_manifest(const std::filesystem::path& save) {
  const std::filesystem::path file = save / kManifestName;
  Json content = parse(file);
  check_envelope(file, content);
  try {
    return manifest_from(file, content);
  } catch (const Json::exception& error) {
    throw DamagedSave(file, concat("has a missing or invalid field: ", error.what()));
  }
}

void verify(const std::filesystem::path& file, const FileDigest& expected) {
  const uint64_t size = size_of(file);
  if (size != expected.bytes)
    throw DamagedSave(file, concat("has ", size, " bytes, but was written with ", expected.bytes));
  FileDigest digest;
  read_or_throw(file, size, [&](const char* bytes, size_t count) { digest.add(bytes, count); });
  if (digest.crc32 != expected.crc32) throw DamagedSave(file, "does not match its checksum");
}

void verify_save(const std::filesystem::path& save, std::optional<FileTime> known_intact) {
  constexpr std::chrono::milliseconds kCoarsestStamp{20};
  for (const auto& [name, digest] : read_manifest(save).files) {
    const std::filesystem::path file = save / (name + kExtension);
    struct stat status = {};
    if (known_intact && stat(file.c_str(), &status) == 0 && std::cmp_equal(status.st_size, digest.bytes)) {
      const auto changed =
          std::chrono::seconds(status.st_ctim.tv_sec) + std::chrono::nanoseconds(status.st_ctim.tv_nsec);
      if (changed + kCoarsestStamp < known_intact->time_since_epoch()) continue;
    }
    verify(file, digest);
  }
}

}  // namespace lockstep::detail
