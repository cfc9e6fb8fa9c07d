#pragma once

// The command line of a sample.

#include <filesystem>
#include <functional>

#include <lockstep/lockstep.h>

namespace samples {

/// The exit status of a run that SIGTERM or Ctrl-C stopped early.
constexpr int kStopped = 130;

/// The help of --shard-optimizer, which every training sample takes.
constexpr const char* kShardHelp = "On several ranks, each keeps only its share of the optimizer's state";

void print_version(const std::string& program);

/// Binds flags to variables, whose values are the defaults. A flag added as "batch-size" is accepted as
/// `--batch-size 8`, `--batch-size=8` and `--batch_size=8`.
class Flags {
 public:
  Flags(std::string program, std::string description);

  void add(const std::string& name, int64_t& value, const std::string& help, int64_t least = 0);
  /// Finite.
  void add(const std::string& name, double& value, const std::string& help);
  // For a default that depends on other things.
  void add(const std::string& name, std::optional<int64_t>& value, const std::string& help,
           int64_t least = 0);
  void add(const std::string& name, std::optional<double>& value, const std::string& help);
  /// One of `choices`, if there are any.
  void add(const std::string& name, std::string& value, const std::string& help,
           const std::vector<std::string>& choices = {});
  void add(const std::string& name, std::filesystem::path& value, const std::string& help);
  /// `--name`, `--name=true` or `--name=false`.
  void add(const std::string& name, bool& value, const std::string& help);
  /// fp32, fp16 or bf16.
  void add(const std::string& name, lockstep::DType& value, const std::string& help);
  void add(const std::string& name, std::optional<lockstep::DType>& value, const std::string& help);
  /// cpu, cuda or cuda:N. Plain cuda needs a GPU and leaves `value` unset, so that an `Accelerator` picks
  /// each rank's own.
  void add(const std::string& name, std::optional<lockstep::Device>& value, const std::string& help);

  /// All of `main`: parses, calls `body` and returns its status. `--help` and `--version` print instead. A
  /// bad flag or an exception is one line on stderr and status 1.
  int run(int argc, char** argv, const std::function<int()>& body) const;

 private:
  struct Flag {
    std::string name;
    std::string help;
    std::string placeholder;  ///< empty for a switch
    std::string default_text;
    std::function<void(const std::string& text)> set;
  };

  /// Returns false after `--help` or `--version`.
  bool parse(int argc, char** argv) const;

  std::string program_;
  std::string description_;
  std::vector<Flag> flags_;
};

}  // namespace samples
