#pragma once

#include <lockstep/core/creation.h>

namespace lockstep {

namespace detail {
struct GeneratorImpl;
}

/// A Philox stream. A seed gives the same numbers on the CPU and on CUDA (normal ones up to rounding),
/// whatever the number of threads. Copies share their position; use one from one thread at a time.
class Generator {
 public:
  explicit Generator(uint64_t seed);

  /// Its position: "seed" and "draws".
  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  friend class GeneratorGuard;
  friend Generator default_generator();
  explicit Generator(std::shared_ptr<detail::GeneratorImpl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<detail::GeneratorImpl> impl_;
};

/// Makes `generator` the one that this thread's random ops draw from, until the end of the scope.
class [[nodiscard]] GeneratorGuard {
 public:
  [[nodiscard]] explicit GeneratorGuard(const Generator& generator);
  GeneratorGuard(const GeneratorGuard&) = delete;
  GeneratorGuard& operator=(const GeneratorGuard&) = delete;
  ~GeneratorGuard();

 private:
  std::shared_ptr<detail::GeneratorImpl> previous_;
};

/// The generator that this thread draws from now.
Generator default_generator();

/// Restarts this thread's generator. Until then each thread has its own, seeded by the system.
void manual_seed(uint64_t seed);

/// Uniform on [0, 1).
Tensor rand(const Shape& shape, const TensorOptions& options = {});
Tensor randn(const Shape& shape, const TensorOptions& options = {});
Tensor rand_like(const Tensor& other);
Tensor randn_like(const Tensor& other);
/// Integers from `low` up to, but not including, `high`.
Tensor randint(int64_t low, int64_t high, const Shape& shape, const TensorOptions& options = {});
/// The numbers 0 to n - 1 in random order.
Tensor randperm(int64_t n, const TensorOptions& options = {});
/// Draws `num_samples` positions from `weights` [C], or from each row of [N, C], in proportion to their
/// values. It waits for the device, to refuse weights that are negative or not finite, or too few above 0.
/// (ops/multinomial.cc)
Tensor multinomial(const Tensor& weights, int64_t num_samples, bool replacement = false);

/// Zeroes each element with probability `p`, and divides the others by 1 - p. No mask is stored: backward
/// computes it again from the same random numbers.
Tensor dropout(const Tensor& x, double p = 0.5, bool training = true);

}  // namespace lockstep
