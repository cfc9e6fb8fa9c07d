#include <algorithm>
#include <charconv>

#include <lockstep/core/io/atomic_file.h>
#include <lockstep/data/formats/image.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/file_trackers.h>
#include <lockstep/training/tracking/log_file.h>
#include <lockstep/training/tracking/log_text.h>

namespace lockstep::training {

using namespace detail;
namespace fs = std::filesystem;

namespace {

constexpr const char* kOp = "JsonLinesTracker";
constexpr const char* kLog = "metrics.jsonl";
constexpr const char* kImages = "metrics-images";
constexpr size_t kOffsetDigits = 12;

constexpr LogFormat kFormat{.op = kOp,
                            .is_log = [](const std::string& name) { return name == kLog; },
                            .name = [](const std::string& /*before*/) { return std::string(kLog); },
                            .attachments = kImages};

std::string line(int64_t step, const char* kind, const Config& entries) {
  return concat("{\"step\":", std::to_string(step), ",\"", kind, "\":", json_object(entries), "}\n");
}

/// The offset of the image's record makes the name unique, and tells a resumed run which images to drop.
std::string image_file_name(int64_t offset, const std::string& name) {
  std::string digits = std::to_string(offset);
  digits.insert(0, kOffsetDigits - std::min(kOffsetDigits, digits.size()), '0');
  std::string hint = name.substr(0, 64);
  const auto is_unsafe = [](char c) {
    return (c < '0' || c > '9') && (c < 'a' || c > 'z') && (c < 'A' || c > 'Z');
  };
  std::ranges::replace_if(hint, is_unsafe, '_');
  return concat(digits, '-', hint, ".png");
}

void remove_images_from(int64_t offset, const fs::path& folder) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    int64_t start = -1;
    const char* rest = std::from_chars(name.data(), name.data() + name.size(), start).ptr;
    const bool is_ours = rest >= name.data() + kOffsetDigits && *rest == '-' && name.ends_with(".png");
    if (is_ours && start >= offset) remove(entry->path(), error);
  }
}

}  // namespace

JsonLinesTracker::JsonLinesTracker(const fs::path& folder)
    : file_(std::make_unique<LogFile>(kFormat, folder)) {}
JsonLinesTracker::JsonLinesTracker(JsonLinesTracker&&) noexcept = default;
JsonLinesTracker& JsonLinesTracker::operator=(JsonLinesTracker&&) noexcept = default;
JsonLinesTracker::~JsonLinesTracker() = default;

LogFile& JsonLinesTracker::file() const {
  if (file_ == nullptr) fail(kOp, ": this tracker was moved from");
  return *file_;
}

void JsonLinesTracker::log(int64_t step, const std::map<std::string, double>& values) {
  if (!values.empty()) file().append(line(step, "values", Config(values.begin(), values.end())));
}

void JsonLinesTracker::log_image(int64_t step, const std::string& name, const Tensor& image) {
  const Png png = encode_png("JsonLinesTracker::log_image", image);
  const fs::path relative = fs::path(kImages) / image_file_name(file().end(), name);
  std::error_code ignored;  // writing the file reports it
  create_directory(file().folder() / kImages, ignored);
  AtomicFile picture(kOp, file().folder() / relative);
  picture.write(png.bytes.data(), png.bytes.size());
  picture.commit();
  file().append(line(step, "image", {{name, relative.string()}}));
}

void JsonLinesTracker::log_text(int64_t step, const std::string& name, const std::string& text) {
  file().append(line(step, "text", {{name, text}}));
}

void JsonLinesTracker::log_config(const Config& config) {
  file().append(concat("{\"config\":", json_object(config), "}\n"));
}

void JsonLinesTracker::flush() { file().sync(); }
StateDict JsonLinesTracker::state_dict() { return file().state_dict(); }

void JsonLinesTracker::load_state_dict(const StateDict& state) {
  if (file().load_state_dict(state)) remove_images_from(file().end(), file().folder() / kImages);
}

}  // namespace lockstep::training
