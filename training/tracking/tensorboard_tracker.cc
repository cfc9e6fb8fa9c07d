#include <algorithm>
#include <charconv>
#include <chrono>
#include <cmath>

#include <lockstep/data/formats/image.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/file_trackers.h>
#include <lockstep/training/tracking/event_record.h>
#include <lockstep/training/tracking/log_file.h>
#include <lockstep/training/tracking/log_text.h>

namespace lockstep::training {

using namespace detail;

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
