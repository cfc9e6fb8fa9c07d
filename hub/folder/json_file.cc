#include <algorithm>
#include <utility>

#include <lockstep/core/io/files.h>
#include <lockstep/hub/folder/json_file.h>

namespace lockstep::detail {
namespace {

constexpr int kMaxJsonDepth = 32;

/// The parser's own callback could count this, but makes a list of objects take quadratic time.
int depth_of(std::string_view json) {
  int depth = 0;
  int deepest = 0;
  bool in_string = false;
  for (size_t i = 0; i < json.size(); ++i) {
    const char c = json[i];
    if (c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (!in_string && (c == '[' || c == '{')) deepest = std::max(deepest, ++depth);
    if (!in_string && (c == ']' || c == '}')) --depth;
  }
  return deepest;
}

}  // namespace

std::string read_whole_file(const std::filesystem::path& path, int64_t limit_mib) {
  std::error_code error;
  const uintmax_t size = file_size(path, error);
  if (error) fail("cannot read ", path.string(), ": ", error.message());
  if (std::cmp_greater(size, limit_mib << 20))
    fail(path.string(), " has ", size, " bytes, but such a file may have at most ", limit_mib, " MiB");
  std::string bytes;
  bytes.reserve(size);
  if (const char *cause =
          read_in_pieces(path, size, [&](const char* piece, size_t n) { bytes.append(piece, n); }))
    fail("cannot read ", path.string(), ": ", cause);
  if (bytes.starts_with("version https://git-lfs"))
    fail(path.string(), " is a Git LFS pointer; fetch the file with `git lfs pull`");
  return bytes;
}

void check_model_folder(const std::filesystem::path& folder) {
  if (std::error_code error; is_directory(folder, error)) return;
  fail(folder.string(), " is not a folder; a model is a folder with config.json and model.safetensors, ",
       "such as scripts/download-model makes");
}

void create_model_folder(const std::filesystem::path& folder) {
  if (std::error_code error; !create_directories(folder, error) && error)
    fail("cannot create the folder ", folder.string(), ": ", error.message());
}

Json parse_json(const std::string& name, std::string_view text) {
  if (text.find('\0') != text.npos) fail(name, " is not UTF-8 text (it may be UTF-16); save it as UTF-8");
  if (depth_of(text) > kMaxJsonDepth) fail(name, " is nested more than ", kMaxJsonDepth, " levels deep");
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    fail(name, " is not valid JSON: ", cause.substr(cause.find(' ') + 1, 200));
  }
}

std::string shown(const Json& value) {
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= 60 ? text : text.substr(0, 60) + "...";
}

const Json& member(const Json& object, std::string_view key) {
  static const Json null;
  const auto found = object.find(std::string(key));
  return found == object.end() ? null : *found;
}

JsonFile::JsonFile(const std::filesystem::path& path, int64_t limit_mib)
    : name(path.string()), root(parse_json(name, read_whole_file(path, limit_mib))) {
  if (!root.is_object()) fail(name, " must hold one JSON object, not ", shown(root));
}

}  // namespace lockstep::detail
