// The two trackers only encode records. `LogFile` writes them, and takes a log back to where a save found it.

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cmath>

#include <lockstep/core/io/atomic_file.h>
#include <lockstep/data/formats/image.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/file_trackers.h>
#include <lockstep/training/tracking/event_record.h>
#include <lockstep/training/tracking/log_file.h>
#include <lockstep/training/tracking/log_text.h>

namespace lockstep::training {

using namespace detail;
namespace fs = std::filesystem;

// JsonLinesTracker: a JSON object on each line of metrics.jsonl, and images as PNG files beside it.

namespace {

constexpr const char* kJsonLines = "JsonLinesTracker";
constexpr const char* kLog = "metrics.jsonl";
constexpr const char* kImages = "metrics-images";
constexpr size_t kOffsetDigits = 12;

constexpr LogFormat kJsonLinesFormat{.op = kJsonLines,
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
  std::error_code ignored;
  for (const std::string& name : list_folder(folder, ignored)) {
    int64_t start = -1;
    const char* rest = std::from_chars(name.data(), name.data() + name.size(), start).ptr;
    const bool is_ours = rest >= name.data() + kOffsetDigits && *rest == '-' && name.ends_with(".png");
    if (is_ours && start >= offset) remove(folder / name, ignored);
  }
}

}  // namespace

JsonLinesTracker::JsonLinesTracker(const fs::path& folder)
    : file_(std::make_unique<LogFile>(kJsonLinesFormat, folder)) {}
JsonLinesTracker::JsonLinesTracker(JsonLinesTracker&&) noexcept = default;
JsonLinesTracker& JsonLinesTracker::operator=(JsonLinesTracker&&) noexcept = default;
JsonLinesTracker::~JsonLinesTracker() = default;

LogFile& JsonLinesTracker::file() const {
  if (file_ == nullptr) fail(kJsonLines, ": this tracker was moved from");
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
  write_atomically(kJsonLines, file().folder() / relative, png.bytes);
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

// TensorBoardTracker: an Event protocol buffer in each TFRecord frame of an event file.

namespace {

// Field numbers, by message, as TensorBoard's .proto files give them.
// clang-format off
namespace event { constexpr int kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5; }
namespace summary { constexpr int kValue = 1; }
namespace summary_value { constexpr int kTag = 1, kSimpleValue = 2, kImage = 4, kTensor = 8, kMetadata = 9; }
namespace summary_image { constexpr int kHeight = 1, kWidth = 2, kColorspace = 3, kEncoded = 4; }
namespace summary_metadata { constexpr int kPluginData = 1; }
namespace plugin_data { constexpr int kPluginName = 1, kContent = 2; }
namespace tensor_proto { constexpr int kDType = 1, kShape = 2, kStringValue = 8; }
namespace tensor_shape { constexpr int kDim = 2, kDimSize = 1; }
namespace data_type { constexpr int kFloat = 1, kString = 7; }
namespace hparams_data { constexpr int kSessionStartInfo = 3; }
namespace session_start { constexpr int kHparams = 1, kStartTime = 5; }
namespace map_entry { constexpr int kKey = 1, kValue = 2; }
namespace any_value { constexpr int kNumber = 2, kString = 3, kBool = 4; }
// clang-format on

constexpr const char* kTensorBoard = "TensorBoardTracker";
constexpr std::string_view kPrefix = "events.out.tfevents.";
// A protocol buffer ends at 2 GiB, and a reader gives up on the whole file at one that it cannot parse.
constexpr size_t kLargestEvent = size_t{1} << 30;

double now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// A running TensorBoard remembers how far it has read each file, so one that was cut back needs a new name.
std::string file_name(const std::string& before) {
  uint32_t seconds = 0;
  if (before.starts_with(kPrefix))
    std::from_chars(before.data() + kPrefix.size(), before.data() + before.size(), seconds);
  return concat(kPrefix, std::to_string(std::max(static_cast<int64_t>(now()), int64_t{seconds} + 1)),
                ".lockstep");
}

std::string header() {
  return frame_record(
      Protobuf().real(event::kWallTime, now()).bytes(event::kFileVersion, "brain.Event:2").encoded());
}

constexpr LogFormat kEventFormat{
    .op = kTensorBoard,
    .is_log = [](const std::string& name) { return name.find("tfevents") != std::string::npos; },
    .name = file_name,
    .header = header};

std::string record(int64_t step, const std::vector<Protobuf>& values) {
  Protobuf all;
  for (const Protobuf& value : values) all.message(summary::kValue, value);
  if (all.encoded().size() > kLargestEvent)
    fail(kTensorBoard, ": cannot log ", all.encoded().size(), " bytes at once; the limit is ", kLargestEvent);
  return frame_record(Protobuf()
                          .real(event::kWallTime, now())
                          .integer(event::kStep, step)
                          .message(event::kSummary, all)
                          .encoded());
}

Protobuf tagged(const std::string& tag) { return Protobuf().bytes(summary_value::kTag, tag); }

Protobuf for_plugin(const std::string& tag, const char* plugin, const Protobuf& content,
                    const Protobuf& tensor) {
  const Protobuf data =
      Protobuf().bytes(plugin_data::kPluginName, plugin).message(plugin_data::kContent, content);
  return tagged(tag)
      .message(summary_value::kMetadata, Protobuf().message(summary_metadata::kPluginData, data))
      .message(summary_value::kTensor, tensor);
}

Protobuf vector_of(int dtype, int64_t size) {
  const Protobuf shape =
      Protobuf().message(tensor_shape::kDim, Protobuf().integer(tensor_shape::kDimSize, size));
  return Protobuf().integer(tensor_proto::kDType, dtype).message(tensor_proto::kShape, shape);
}

Protobuf text_value(const std::string& tag, const std::string& text) {
  return for_plugin(tag, "text", {},
                    vector_of(data_type::kString, 1).bytes(tensor_proto::kStringValue, valid_utf8(text)));
}

Protobuf setting(bool value) { return Protobuf().integer(any_value::kBool, value ? 1 : 0); }
Protobuf setting(const std::string& value) { return Protobuf().bytes(any_value::kString, valid_utf8(value)); }

// The plugin sends its numbers as JSON, and fails on one that is not finite.
Protobuf setting(double value) {
  if (std::isfinite(value)) return Protobuf().real(any_value::kNumber, value);
  return setting(std::string(std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity"));
}

// Its numbers are doubles, which would round a 64-bit seed.
Protobuf setting(int64_t value) {
  constexpr int64_t kExact = int64_t{1} << 53;
  return value >= -kExact && value <= kExact ? setting(static_cast<double>(value))
                                             : setting(std::to_string(value));
}

}  // namespace

TensorBoardTracker::TensorBoardTracker(const std::filesystem::path& folder)
    : file_(std::make_unique<LogFile>(kEventFormat, folder)) {}
TensorBoardTracker::TensorBoardTracker(TensorBoardTracker&&) noexcept = default;
TensorBoardTracker& TensorBoardTracker::operator=(TensorBoardTracker&&) noexcept = default;
TensorBoardTracker::~TensorBoardTracker() = default;

LogFile& TensorBoardTracker::file() const {
  if (file_ == nullptr) fail(kTensorBoard, ": this tracker was moved from");
  return *file_;
}

std::string TensorBoardTracker::tag(const std::string& name, const std::string& kind) {
  const auto& [text, first_kind] = *kinds_.try_emplace(valid_utf8(name), kind).first;
  if (first_kind != kind) {
    fail(kTensorBoard, ": cannot log ", kind, " as '", text, "', which holds ", first_kind,
         "; TensorBoard shows one kind of data per name, so use another");
  }
  return text;
}

void TensorBoardTracker::log(int64_t step, const std::map<std::string, double>& values) {
  if (values.empty()) return;
  std::vector<Protobuf> scalars;
  scalars.reserve(values.size());
  for (const auto& [name, value] : values)
    scalars.push_back(
        tagged(tag(name, "numbers")).real(summary_value::kSimpleValue, static_cast<float>(value)));
  file().append(record(step, scalars));
}

void TensorBoardTracker::log_image(int64_t step, const std::string& name, const Tensor& image) {
  const Png png = encode_png("TensorBoardTracker::log_image", image);
  const Protobuf picture = Protobuf()
                               .integer(summary_image::kHeight, png.height)
                               .integer(summary_image::kWidth, png.width)
                               .integer(summary_image::kColorspace, png.channels)
                               .bytes(summary_image::kEncoded, png.bytes);
  file().append(record(step, {tagged(tag(name, "images")).message(summary_value::kImage, picture)}));
}

void TensorBoardTracker::log_text(int64_t step, const std::string& name, const std::string& text) {
  file().append(record(step, {text_value(tag(name, "text"), text)}));
}

void TensorBoardTracker::log_config(const Config& config) {
  Protobuf start;
  for (const auto& [name, value] : config) {
    const Protobuf encoded = std::visit([](const auto& held) { return setting(held); }, value);
    start.message(session_start::kHparams,
                  Protobuf().bytes(map_entry::kKey, valid_utf8(name)).message(map_entry::kValue, encoded));
  }
  start.real(session_start::kStartTime, now());
  const Protobuf hparams =
      for_plugin("_hparams_/session_start_info", "hparams",
                 Protobuf().message(hparams_data::kSessionStartInfo, start), vector_of(data_type::kFloat, 0));
  // The plugin keeps only a run's first settings, so later ones would otherwise be seen nowhere.
  const Protobuf text = text_value("_hparams_/text", concat("    ", json_object(config)));
  file().append(record(0, {hparams, text}));
}

void TensorBoardTracker::flush() { file().sync(); }
StateDict TensorBoardTracker::state_dict() { return file().state_dict(); }
void TensorBoardTracker::load_state_dict(const StateDict& state) { file().load_state_dict(state); }

}  // namespace lockstep::training
