#pragma once

#include <lockstep/core/random.h>

namespace lockstep::detail {

/// An accelerator's generator. It is the thread's from the start, and at the end gives way to the one before
/// it, in whatever order several of these end.
class RandomStream {
 public:
  /// Rank 0 uses `seed` itself, and the others one derived from it. Without a seed it carries on the thread's
  /// generator, unless that is another stream's.
  RandomStream(std::optional<uint64_t> seed, int rank);
  RandomStream(const RandomStream&) = delete;
  RandomStream& operator=(const RandomStream&) = delete;
  ~RandomStream();

  /// Takes the thread back from another stream. A user's `GeneratorGuard` is left in force.
  void activate() const;
  Generator& generator() { return generator_; }

  struct Registration;

 private:
  Generator generator_;
  std::shared_ptr<Registration> registration_;
};

}  // namespace lockstep::detail
