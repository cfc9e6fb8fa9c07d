#pragma once

#include <lockstep/core/io/file_descriptor.h>
#include <lockstep/training/sweep/config.h>

namespace lockstep::detail {

/// A line of trials.jsonl, without its end. Ranks send trials to each other in this form too. The
/// settings are packed, here and in all of `SweepFolder`.
std::string to_line(const training::TrialResult& result, const BandValues& band_values = {});
/// Nothing if the line is damaged. `folder` is the sweep's.
std::optional<training::TrialResult> from_line(std::string_view line, const std::filesystem::path& folder,
                                               BandValues* band_values = nullptr);

/// A sweep's folder, locked against other sweeps: sweep-info.json says what is swept, trials.jsonl has a line
/// for each trial that has ended, and each trial has a folder.
class SweepFolder {
 public:
  /// Creates it, or reads the trials that it has. One that belongs to another sweep is refused untouched.
  SweepFolder(std::filesystem::path path, const SweepConfig& sweep, const training::SweepOptions& options);

  const std::vector<training::TrialResult>& results() const { return results_; }
  /// For each result.
  const std::vector<BandValues>& band_values() const { return band_values_; }
  /// Empties the folder of the next trial, in which an interrupted attempt may have left files.
  void clear_next() const;
  /// Returns once the line is on disk.
  void append(const training::TrialResult& result, const BandValues& band_values);

 private:
  [[noreturn]] void refuse(const std::string& reason) const;
  /// For a system call on trials.jsonl.
  void check(bool succeeded) const;
  /// Writes sweep-info.json in a new folder, and else refuses one that describes another sweep.
  void check_identity(const SweepConfig& sweep, const training::SweepOptions& options) const;
  void load(const SweepConfig& sweep);
  void write(const std::string& text) const;

  std::filesystem::path path_;
  FileDescriptor trials_;
  std::vector<training::TrialResult> results_;
  std::vector<BandValues> band_values_;
};

}  // namespace lockstep::detail
