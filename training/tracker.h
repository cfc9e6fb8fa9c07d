#pragma once

#include <variant>

#include <lockstep/core/tensor.h>

namespace lockstep::training {

/// Named settings, such as a trial's.
using Config = std::map<std::string, std::variant<bool, int64_t, double, std::string>>;

/// Where a run's figures go. A tracker touches nothing until its first call, so every rank may make one; an
/// `Accelerator` calls it on rank 0 only.
class Tracker {
 public:
  virtual ~Tracker() = default;

  virtual void log(int64_t step, const std::map<std::string, double>& values) = 0;
  /// `image` is on the CPU, in a form that `data::save_image` takes.
  virtual void log_image(int64_t step, const std::string& name, const Tensor& image) = 0;
  virtual void log_text(int64_t step, const std::string& name, const std::string& text) = 0;
  virtual void log_config(const Config& config) = 0;
  virtual void flush() {}

  /// How far the log has come, once that much is on disk. A saved state keeps it.
  virtual StateDict state_dict() { return {}; }
  /// Takes the log back to that point, so that a resumed run repeats no step.
  virtual void load_state_dict(const StateDict& /*state*/) {}
};

}  // namespace lockstep::training
