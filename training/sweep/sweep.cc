// A sweep runs the user's function once for each choice of settings, on all ranks together. Rank 0 chooses a
// trial and broadcasts it, all ranks run it and agree on how it ended, and rank 0 appends it to trials.jsonl.
//
// Invariant: the next trial depends only on the configuration, the seed and the recorded trials. So a sweep
// that is killed in trial 5 finds trials 0 to 4 in its folder, and runs the same trial 5 again.
//
// A trial that throws is recorded as failed, and the sweep goes on.

#include <algorithm>
#include <cmath>

#include <lockstep/core/random.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/runtime/environment.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/sweep.h>
#include <lockstep/training/sweep/agent_file.h>
#include <lockstep/training/sweep/folder.h>
#include <lockstep/training/sweep/report.h>
#include <lockstep/training/sweep/search.h>
#include <lockstep/training/sweep/structured.h>

namespace lockstep::training {

using namespace detail;

namespace {

constexpr size_t kMaxErrorSize = 4000;

/// Rank 0's part: it alone reads the configuration, chooses settings and keeps the record.
class Leader {
 public:
  Leader(const std::filesystem::path& config, const std::filesystem::path& folder,
         const SweepOptions& options)
      : options_(options),
        sweep_(read_sweep_config(config, options)),
        limit_(find_limit()),
        folder_(folder, sweep_, options) {
    for (const std::string& warning : sweep_.warnings) print("warning: " + warning + "\n");
    if (!folder_.results().empty())
      print(concat("resuming after trial ", folder_.results().size() - 1, "\n"));
  }

  /// The next trial as a line, or an empty one at the end.
  std::string next() {
    const std::vector<TrialResult>& results = folder_.results();
    if (std::ssize(results) >= limit_ ||
        std::ranges::any_of(results, [&](const auto& r) { return meets_target(r); }))
      return {};
    const std::optional<Config> config = suggest(sweep_, options_.seed, results);
    if (!config) return {};
    folder_.clear_next();
    if (sweep_.early_terminate)
      judge_.emplace(*sweep_.early_terminate, sweep_.maximize, folder_.band_values());
    stopped_at_.reset();
    return to_line({.trial = {.number = std::ssize(results), .config = *config, .seed = options_.seed}});
  }

  /// Whether the running trial is to stop.
  bool report(double metric) {
    if (!stopped_at_ && judge_ && judge_->report(metric)) stopped_at_ = metric;
    return stopped_at_.has_value();
  }

  void record(TrialResult result) {
    result.stopped = stopped_at_ && result.error.empty();
    if (result.stopped) result.metrics.try_emplace(sweep_.metric, *stopped_at_);
    if (result.error.empty() && !sweep_.metric.empty() && !sweep_.cost(result)) {
      const auto found = result.metrics.find(sweep_.metric);
      result.error =
          concat("the metric '", sweep_.metric, "' ",
                 found == result.metrics.end() ? "was not returned" : "is " + to_text(found->second));
    }
    folder_.append(result, judge_ ? judge_->values() : BandValues());
    print(describe_trial(result) + "\n");
  }

  /// Prints the table, and returns the ranked results, a line each.
  std::string finish() const {
    const std::vector<TrialResult> results = ranked(sweep_, folder_.results());
    print("\n" + ranked_table(sweep_, results));
    std::string lines;
    for (const TrialResult& result : results) lines += to_line(result) + "\n";
    return lines;
  }

  void print(const std::string& text) const {
    if (options_.file == nullptr) return;
    std::fputs(text.c_str(), options_.file);
    std::fflush(options_.file);
  }

 private:
  int64_t find_limit() const {
    if (options_.count && *options_.count < 1)
      fail("run_sweep: the count must be at least 1, got ", *options_.count);
    if (sweep_.method != "grid" && !options_.count && !sweep_.run_cap && !sweep_.target)
      fail("run_sweep: a ", sweep_.method, " sweep would never end; give it a 'run_cap' or a count");
    return std::min(options_.count.value_or(INT64_MAX), sweep_.run_cap.value_or(INT64_MAX));
  }

  bool meets_target(const TrialResult& result) const {
    const std::optional<double> cost = sweep_.cost(result);
    return sweep_.target && cost && *cost <= (sweep_.maximize ? -*sweep_.target : *sweep_.target);
  }

  const SweepOptions& options_;
  SweepConfig sweep_;
  int64_t limit_;
  SweepFolder folder_;
  // Of the running trial.
  std::optional<HyperbandJudge> judge_;
  std::optional<double> stopped_at_;  ///< the report that stopped it
};

/// Collective: what `work` returns on rank 0. If it throws, every rank does.
std::string from_rank_0(const dist::ProcessGroup& group, const std::function<std::string()>& work) {
  std::string message;
  try {
    if (group.rank() == 0) message = "+" + work();
  } catch (const std::exception& error) {
    message = concat("-", error.what());
  }
  message = group.broadcast_bytes(message);
  if (message[0] == '-') throw Error(message.substr(1));
  return message.substr(1);
}

/// How a trial ended on one rank. Where ranks differ, the highest value is reported: an exception on
/// one rank causes the mismatch or the lost group that the others see.
enum class Ending : char { Returned = 'a', LostGroup, Mismatched, Threw };

struct Outcome {
  Ending ending = Ending::Returned;
  std::string error = {};
};

Outcome outcome_of(const std::function<void()>& work) {
  try {
    work();
    return {};
  } catch (const dist::CommunicationError& error) {
    return {Ending::LostGroup, error.what()};
  } catch (const dist::MismatchError& error) {
    return {Ending::Mismatched, error.what()};
  } catch (const std::exception& error) {
    return {Ending::Threw, *error.what() != '\0' ? error.what() : "an exception without a message"};
  } catch (...) {
    return {Ending::Threw, current_error_text()};
  }
}

/// The trial as the user's function gets it; structured.h has the two forms of its settings.
Trial unpacked(Trial trial) {
  trial.config = unpack(trial.config);
  return trial;
}

/// `leader` is null except on rank 0.
Outcome run_trial(const TrialFunction& function, const dist::ProcessGroup& group, Leader* leader,
                  TrialResult& result) {
  const auto running = std::make_shared<bool>();
  const auto report = [&group, leader, alive = std::weak_ptr(running)](double metric) {
    if (alive.expired()) fail("Trial::report: the trial has ended");
    const bool stops = leader != nullptr && leader->report(metric);
    return !group.impl().agree("Trial::report", stops ? "stop" : "").front().payload.empty();
  };
  const auto start = std::chrono::steady_clock::now();
  Outcome outcome = outcome_of([&] {
    const GeneratorGuard guard(Generator(result.trial.seed + group.rank()));
    std::filesystem::create_directories(result.trial.folder);
    Trial trial = unpacked(result.trial);
    trial.report = report;
    result.metrics = function(trial, group);
  });
  // A GPU reports a fault at the next read, which must not be the next trial's.
  for (int i = 0; i < cuda_device_count(); ++i) {
    const MemoryStats memory = memory_stats(Device::cuda(i));
    if (memory.peak_bytes + memory.cached_bytes == 0) continue;
    Outcome late = outcome_of([&] { synchronize(Device::cuda(i)); });
    if (outcome.ending == Ending::Returned) outcome = std::move(late);
  }
  result.seconds = dist::Seconds(std::chrono::steady_clock::now() - start).count();
  return outcome;
}

/// Collective: waits until every rank has left the trial, and returns why it failed, if it did.
std::string leave_trial(const dist::ProcessGroup& group, int64_t number, const Outcome& outcome) {
  const std::string own = static_cast<char>(outcome.ending) + outcome.error.substr(0, kMaxErrorSize);
  std::optional<Answers> all;
  while (!all) {
    try {
      all = group.impl().agree(concat("run_sweep, having left trial ", number), own);
    } catch (const dist::MismatchError&) {
      // Some rank was still in the trial. It has now thrown the same error, and will come here.
      continue;
    }
  }
  const auto cause =
      std::ranges::max_element(*all, {}, [](const Answer& answer) { return answer.payload[0]; });
  return (all->size() == 1 ? "" : concat("rank ", cause->rank, ": ")) + cause->payload.substr(1);
}

/// Collective. A rank that is gone ends the sweep with the error that names it, and the trial is not
/// recorded.
dist::ProcessGroup regroup(const dist::CommunicationError& cause) {
  try {
    return dist::init_process_group();
  } catch (const Error&) {
    throw cause;
  }
}

template <ScalarSetting T>
T setting_as(const Setting& setting, const std::string& what) {
  if (const T* exact = std::get_if<T>(&setting)) return *exact;
  const std::optional<double> number = as_number(setting);
  const char* wanted = std::is_same_v<T, bool> ? "a boolean" : "a string; put it in quotes";
  if constexpr (std::is_same_v<T, double>) {
    if (number) return *number;
    wanted = "a number";
  } else if constexpr (std::is_same_v<T, int64_t>) {
    if (number && *number == std::floor(*number) && std::abs(*number) < 0x1p63)
      return static_cast<T>(*number);
    wanted = "a whole number";
  }
  const bool is_text = std::holds_alternative<std::string>(setting);
  fail("Trial::get: ", what, " is ", is_text ? "the string " : "", to_text(setting), ", but must be ",
       wanted);
}

}  // namespace

template <SettingType T>
T Trial::get(const std::string& name, const std::optional<T>& fallback) const {
  const auto found = config.find(name);
  if (found == config.end()) {
    if (!fallback) fail("Trial::get: the sweep has no parameter '", name, "', or it is null");
    return *fallback;
  }
  const std::string what = "the parameter '" + name + "'";
  if constexpr (ScalarSetting<T>) {
    return setting_as<T>(found->second, what);
  } else {
    const std::optional<std::vector<Setting>> items = items_of(found->second);
    if (!items)
      fail("Trial::get: ", what, " is ", to_text(found->second), ", but must be a list without null");
    T list;
    for (const Setting& item : *items)
      list.push_back(setting_as<typename T::value_type>(item, "an item of " + what));
    return list;
  }
}

template bool Trial::get(const std::string&, const std::optional<bool>&) const;
template int64_t Trial::get(const std::string&, const std::optional<int64_t>&) const;
template double Trial::get(const std::string&, const std::optional<double>&) const;
template std::string Trial::get(const std::string&, const std::optional<std::string>&) const;
template std::vector<bool> Trial::get(const std::string&, const std::optional<std::vector<bool>>&) const;
template std::vector<int64_t> Trial::get(const std::string&,
                                         const std::optional<std::vector<int64_t>>&) const;
template std::vector<double> Trial::get(const std::string&, const std::optional<std::vector<double>>&) const;
template std::vector<std::string> Trial::get(const std::string&,
                                             const std::optional<std::vector<std::string>>&) const;

std::vector<TrialResult> run_sweep(const std::filesystem::path& config, const std::filesystem::path& folder,
                                   const TrialFunction& function, const SweepOptions& options) {
  if (!function) fail("run_sweep: the trial function is empty");
  dist::ProcessGroup group = options.group ? *options.group : dist::init_process_group();
  std::optional<Leader> leader;
  std::string line = from_rank_0(group, [&] { return leader.emplace(config, folder, options).next(); });
  while (!line.empty()) {
    TrialResult result = *from_line(line, folder);
    const Outcome outcome = run_trial(function, group, leader ? &*leader : nullptr, result);
    try {
      result.error = leave_trial(group, result.trial.number, outcome);
    } catch (const dist::CommunicationError& error) {
      if (options.group) throw;
      if (leader)
        leader->print(concat("trial ", result.trial.number,
                             " broke the group; making a new one: ", error.what(), "\n"));
      group = regroup(error);
      const bool has_cause = outcome.ending != Ending::Returned;
      result.error = leave_trial(group, result.trial.number,
                                 has_cause ? outcome : Outcome{Ending::LostGroup, error.what()});
    }
    line = from_rank_0(group, [&] {
      leader->record(result);
      return leader->next();
    });
  }
  std::istringstream lines(from_rank_0(group, [&] { return leader->finish(); }));
  std::vector<TrialResult> results;
  while (std::getline(lines, line)) {
    TrialResult& result = results.emplace_back(*from_line(line, folder));
    result.trial = unpacked(result.trial);
  }
  return results;
}

std::optional<Trial> wandb_agent_trial(const dist::ProcessGroup& group) {
  const std::string line = from_rank_0(group, [] {
    const std::optional<std::string> path = environment_variable("WANDB_SWEEP_PARAM_PATH");
    return path ? to_line({.trial = {.config = read_agent_file(*path)}}) : "";
  });
  if (line.empty()) return {};
  return unpacked({.config = from_line(line, {})->trial.config});
}

}  // namespace lockstep::training
