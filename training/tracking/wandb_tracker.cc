// The tracker only encodes messages, in the form that wandb_child.py describes. `WandbLink` delivers them.

#include <algorithm>
#include <exception>
#include <random>

#include <lockstep/core/creation.h>
#include <lockstep/data/formats/image.h>
#include <lockstep/kernels/runtime/environment.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/tracking/log_text.h>
#include <lockstep/training/tracking/wandb_link.h>
#include <lockstep/training/wandb_tracker.h>

namespace lockstep::training {

using namespace detail;

namespace {

constexpr const char* kRunIdKey = "run_id";
/// `wandb agent` sets it, and a user may. It wins over a save.
constexpr const char* kRunIdVariable = "WANDB_RUN_ID";
constexpr int64_t kLongestRunId = 1024;

/// The id is chosen here and not by W&B, so that a save never has to wait for it.
std::string new_run_id() {
  constexpr std::string_view kLetters = "0123456789abcdefghijklmnopqrstuvwxyz";
  std::random_device source;
  std::string id(12, ' ');
  for (char& letter : id) letter = kLetters[source() % kLetters.size()];
  return id;
}

void check_timeout(const char* name, std::chrono::duration<double> timeout) {
  if (!(timeout.count() > 0 && timeout.count() <= 1e6))
    fail("WandbTracker: ", name, " must be above 0 and at most 1000000 seconds, got ", timeout.count());
}

std::string start_message(const WandbOptions& options) {
  std::string tags;
  for (const std::string& tag : options.tags) tags += (tags.empty() ? "" : ",") + json_string(tag);
  const Config settings = {{"project", options.project},
                           {"entity", options.entity},
                           {"run_name", options.name},
                           {"run_group", options.group},
                           {"mode", options.mode}};
  return concat("[", json_object({{"finish_timeout", options.finish_timeout.count()}}), ",",
                json_object(settings), ",[", tags, "]]\n");
}

}  // namespace

WandbTracker::WandbTracker(WandbOptions options)
    : options_(std::move(options)),
      run_id_(environment_variable(kRunIdVariable).value_or(new_run_id())),
      exceptions_(std::uncaught_exceptions()) {
  const std::string& mode = options_.mode;
  if (!mode.empty() && mode != "online" && mode != "offline" && mode != "disabled")
    fail("WandbTracker: the mode must be online, offline or disabled, got '", mode, "'");
  check_timeout("start_timeout", options_.start_timeout);
  check_timeout("finish_timeout", options_.finish_timeout);
}

WandbTracker::~WandbTracker() { finish(std::uncaught_exceptions() > exceptions_ ? 1 : 0); }

void WandbTracker::start() {
  if (lost_) fail("WandbTracker: its run has finished; call finish() last, or make another tracker");
  if (link_ == nullptr) link_ = std::make_unique<WandbLink>(options_, start_message(options_));
}

int64_t WandbTracker::finish(int exit_code) {
  if (!lost_) lost_ = link_ ? link_->finish(message("finish", {{"exit_code", int64_t{exit_code}}}, {})) : 0;
  link_.reset();
  return *lost_;
}

std::string WandbTracker::message(const char* kind, Config fields, const Config& entries) const {
  fields.insert({{"kind", std::string(kind)}, {"run", run_id_}, {"resumed", resumed_}});
  return "[" + json_object(fields) + "," + json_object(entries) + "]\n";
}

void WandbTracker::send(std::string record) {
  start();
  link_->send(std::move(record));
}

void WandbTracker::log(int64_t step, const std::map<std::string, double>& values) {
  if (!values.empty()) send(message("values", {{"step", step}}, Config(values.begin(), values.end())));
}

void WandbTracker::log_image(int64_t step, const std::string& name, const Tensor& image) {
  const Png png = encode_png("WandbTracker::log_image", image);
  const auto size = static_cast<int64_t>(png.bytes.size());
  send(message("image", {{"step", step}, {"name", name}, {"bytes", size}}, {}) + png.bytes);
}

void WandbTracker::log_text(int64_t step, const std::string& name, const std::string& text) {
  send(message("text", {{"step", step}, {"name", name}, {"text", text}}, {}));
}

void WandbTracker::log_config(const Config& config) { send(message("config", {}, config)); }

StateDict WandbTracker::state_dict() {
  return {{kRunIdKey, tensor(std::vector<uint8_t>(run_id_.begin(), run_id_.end()), {.dtype = DType::U8})}};
}

void WandbTracker::load_state_dict(const StateDict& state) {
  const Tensor id = state.contains(kRunIdKey) ? state.at(kRunIdKey) : Tensor();
  if (!id.defined() || id.dtype() != DType::U8 || id.dim() != 1 || id.numel() < 1 ||
      id.numel() > kLongestRunId) {
    fail("WandbTracker: the state has no run id of 1 to ", kLongestRunId,
         " bytes; if another kind of tracker saved it, prepare this one under a name of its own");
  }
  const auto bytes = id.to_vector<uint8_t>();
  run_id_ = environment_variable(kRunIdVariable).value_or(std::string(bytes.begin(), bytes.end()));
  resumed_ = true;
}

}  // namespace lockstep::training
