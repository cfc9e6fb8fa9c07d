#include <algorithm>

#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/sweep/report.h>
#include <lockstep/training/tracking/log_text.h>

namespace lockstep::detail {
namespace {

using training::TrialResult;

constexpr int kDigits = 6;

std::string one_line(std::string text) {
  std::ranges::replace(text, '\n', ' ');
  return text;
}

}  // namespace

std::vector<TrialResult> ranked(const SweepConfig& sweep, std::vector<TrialResult> results) {
  std::ranges::stable_sort(results, {}, [&](const TrialResult& result) {
    return std::pair(!result.error.empty(), sweep.cost(result).value_or(0));
  });
  return results;
}

std::string describe_trial(const TrialResult& result) {
  std::string text = concat("trial ", result.trial.number, ":");
  for (const auto& [name, value] : result.trial.config)
    text += concat(" ", name, "=", to_text(value, kDigits));
  if (!result.error.empty()) return one_line(text + " -> failed: " + result.error);
  text += result.stopped ? " -> stopped early:" : " ->";
  for (const auto& [name, value] : result.metrics) text += concat(" ", name, "=", to_text(value, kDigits));
  return one_line(text);
}

std::string ranked_table(const SweepConfig& sweep, const std::vector<TrialResult>& results) {
  std::vector<std::vector<std::string>> rows = {
      {"rank", "trial", sweep.metric.empty() ? "status" : sweep.metric}};
  for (const SweepParameter& parameter : sweep.parameters) rows[0].push_back(parameter.name);
  for (const TrialResult& result : results) {
    const bool has_rank = sweep.cost(result).has_value();
    std::vector<std::string> row = {has_rank ? std::to_string(rows.size()) : "-",
                                    std::to_string(result.trial.number)};
    row.push_back(has_rank               ? to_text(result.metrics.at(sweep.metric), kDigits)
                  : result.error.empty() ? "finished"
                                         : "failed");
    if (result.stopped) row.back() += " (stopped)";
    for (const auto& [name, value] : result.trial.config) row.push_back(one_line(to_text(value, kDigits)));
    rows.push_back(std::move(row));
  }
  std::vector<int> widths(rows[0].size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], count_columns(row[i]));
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i)
      text.append(row[i]).append(widths[i] - count_columns(row[i]) + 2, ' ');
    text.append(row.back()).append("\n");
  }
  return text;
}

}  // namespace lockstep::detail
