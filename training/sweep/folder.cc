#include <algorithm>
#include <cmath>
#include <fstream>

#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <sys/file.h>

#include <lockstep/core/io/atomic_file.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/kernels/runtime/fork.h>
#include <lockstep/training/sweep/folder.h>
#include <lockstep/training/sweep/structured.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;
using OrderedJson = nlohmann::ordered_json;

constexpr const char* kTrials = "trials.jsonl";
constexpr const char* kIdentity = "sweep-info.json";
constexpr uintmax_t kMaxBytes = uintmax_t{1} << 30;

std::string dump(const OrderedJson& json, int indent = -1) {
  return json.dump(indent, ' ', false, OrderedJson::error_handler_t::replace);
}

/// A discarded value if the text is not JSON, or is deeper than anything that a sweep writes.
OrderedJson parse_shallow(std::string_view text) {
  bool too_deep = false;
  OrderedJson json = OrderedJson::parse(
      text, [&](int depth, OrderedJson::parse_event_t, OrderedJson&) { return !(too_deep |= depth > 40); },
      false);
  return too_deep ? OrderedJson(OrderedJson::value_t::discarded) : json;
}

std::string trial_name(int64_t number) {
  const std::string digits = std::to_string(number);
  return "trial-" + std::string(4 - std::min<size_t>(digits.size(), 4), '0') + digits;
}

/// All that the suggestions and the results depend on. The number of trials may change.
OrderedJson identity(const SweepConfig& sweep, const training::SweepOptions& options) {
  OrderedJson json = {{"format", 1},
                      {"method", sweep.method},
                      {"metric", sweep.metric},
                      {"goal", sweep.maximize ? "maximize" : "minimize"},
                      {"seed", options.seed}};
  if (sweep.early_terminate) json["early_terminate"] = sweep.early_terminate->describe();
  for (const SweepParameter& parameter : sweep.parameters)
    json["parameter " + parameter.name] = parameter.describe();
  for (const auto& [name, value] : options.context) {
    // These strings are not packed, and may start with any byte.
    const auto* text = std::get_if<std::string>(&value);
    json["context " + name] = text != nullptr ? *text : to_text(value);
  }
  return parse_shallow(dump(json));
}

std::optional<std::string> read_file(const fs::path& path) {
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  if (error || size > kMaxBytes) return {};
  std::string text(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(text.data(), std::ssize(text))) return {};
  return text;
}

}  // namespace

std::string to_line(const training::TrialResult& result, const BandValues& band_values) {
  OrderedJson json = {{"trial", result.trial.number},
                      {"status", !result.error.empty() ? "failed"
                                 : result.stopped      ? "stopped"
                                                       : "finished"},
                      {"config", OrderedJson::object()},
                      {"metrics", OrderedJson::object()}};
  for (const auto& [name, value] : result.trial.config)
    json["config"][name] = OrderedJson::parse(to_json(value));
  for (const auto& [name, value] : result.metrics) json["metrics"][name] = value;
  if (!result.error.empty()) json["error"] = result.error;
  if (!band_values.empty()) json["at_bands"] = band_values;
  json["seed"] = result.trial.seed;
  json["seconds"] = std::round(result.seconds * 1000) / 1000;
  json["folder"] = trial_name(result.trial.number);
  return dump(json);
}

std::optional<training::TrialResult> from_line(std::string_view line, const fs::path& folder,
                                               BandValues* band_values) {
  const OrderedJson json = parse_shallow(line);
  training::TrialResult result;
  try {
    result.trial.number = json.at("trial").get<int64_t>();
    result.trial.seed = json.at("seed").get<uint64_t>();
    result.seconds = json.at("seconds").get<double>();
    result.stopped = json.at("status") == "stopped";
    if (json.at("status") != "finished" && !result.stopped)
      result.error = json.at("error").get<std::string>();
    for (const auto& [name, value] : json.at("config").items())
      result.trial.config[name] = setting_from_json(dump(value));
    if (band_values != nullptr) *band_values = json.value("at_bands", BandValues());
    for (const auto& [name, value] : json.at("metrics").items())
      result.metrics[name] = value.is_null() ? std::nan("") : value.get<double>();
  } catch (const OrderedJson::exception&) {
    return {};
  }
  result.trial.folder = folder / trial_name(result.trial.number);
  return result;
}

SweepFolder::SweepFolder(fs::path path, const SweepConfig& sweep, const training::SweepOptions& options)
    : path_(std::move(path)) {
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) refuse(error.message());
  trials_ = FileDescriptor(open((path_ / kTrials).c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  check(static_cast<bool>(trials_));
  // Some network file systems have no locks, and a sweep should still run there.
  if (flock(trials_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    refuse("another sweep is running in it");
  ForkState::get().close_in_children(trials_.get());
  check_identity(sweep, options);
  load(sweep);
}

void SweepFolder::refuse(const std::string& reason) const {
  fail("run_sweep: cannot use the folder '", path_.string(), "': ", reason);
}

void SweepFolder::check(bool succeeded) const {
  if (!succeeded) refuse(concat(kTrials, ": ", last_system_error()));
}

void SweepFolder::check_identity(const SweepConfig& sweep, const training::SweepOptions& options) const {
  const OrderedJson wanted = identity(sweep, options);
  if (!fs::exists(path_ / kIdentity)) {
    const auto is_trial = [](const fs::directory_entry& entry) {
      return entry.path().filename().string().starts_with("trial-");
    };
    if (fs::file_size(path_ / kTrials) > 0 || std::ranges::any_of(fs::directory_iterator(path_), is_trial))
      refuse(concat("it has trials, but no ", kIdentity, " to say of which sweep; choose another folder"));
    return write_atomically("run_sweep", path_ / kIdentity, dump(wanted, 2) + "\n");
  }
  const OrderedJson found = parse_shallow(read_file(path_ / kIdentity).value_or(""));
  if (!found.is_object())
    refuse(concat("its ", kIdentity, " is damaged; restore it, or choose another folder"));
  const auto shown = [](const OrderedJson& json, const std::string& key) {
    return json.contains(key) ? dump(json.at(key)) : "absent";
  };
  for (const OrderedJson* side : {&wanted, &found}) {
    for (auto item = side->begin(); item != side->end(); ++item) {
      if (shown(found, item.key()) == shown(wanted, item.key())) continue;
      refuse(concat("it holds a different sweep, whose ", item.key(), " is ", shown(found, item.key()),
                    " and not ", shown(wanted, item.key()), "; choose another folder"));
    }
  }
}

void SweepFolder::load(const SweepConfig& sweep) {
  const std::optional<std::string> text = read_file(path_ / kTrials);
  if (!text) refuse(concat(kTrials, " cannot be read, or is larger than 1 GiB"));
  const auto fits = [&](const training::Trial& trial) {
    return trial.number == std::ssize(results_) &&
           std::ranges::equal(trial.config, sweep.parameters, {}, &training::Config::value_type::first,
                              &SweepParameter::name);
  };
  int64_t number = 1;
  for (size_t start = 0; start < text->size(); ++number) {
    const size_t end = std::min(text->find('\n', start), text->size());
    const std::string_view line = std::string_view(*text).substr(start, end - start);
    BandValues band_values;
    std::optional<training::TrialResult> result = from_line(line, path_, &band_values);
    if (!result && end + 1 >= text->size()) {
      // The process died while it wrote this line, so the trial runs again.
      return check(ftruncate(trials_.get(), static_cast<off_t>(start)) == 0);
    }
    if (result && fits(result->trial)) {
      results_.push_back(std::move(*result));
      band_values_.push_back(std::move(band_values));
    } else if (line.find_first_not_of(" \t\r") != std::string_view::npos) {
      refuse(concat("line ", number, " of ", kTrials, " is not the record of trial ", results_.size(),
                    "; restore it, or delete it and the lines after it to run those trials again"));
    }
    if (end == text->size()) write("\n");
    start = end + 1;
  }
}

void SweepFolder::clear_next() const {
  const fs::path folder = path_ / trial_name(std::ssize(results_));
  std::error_code error;
  fs::remove_all(folder, error);
  if (error) refuse(concat(folder.filename().string(), ": ", error.message()));
}

void SweepFolder::write(const std::string& text) const {
  check(trials_.write_all(text) && fsync(trials_.get()) == 0);
}

void SweepFolder::append(const training::TrialResult& result, const BandValues& band_values) {
  const std::string line = to_line(result, band_values);
  write(line + "\n");
  // As a resumed sweep will read it.
  results_.push_back(*from_line(line, path_, &band_values_.emplace_back()));
}

}  // namespace lockstep::detail
