#include <algorithm>
#include <random>

#include <lockstep/core/ops/random.h>
#include <lockstep/training/accelerator/random_stream.h>

namespace lockstep::detail {

struct RandomStream::Registration {
  std::shared_ptr<GeneratorImpl> own;       ///< the stream's generator
  std::shared_ptr<GeneratorImpl> previous;  ///< becomes the thread's again when the stream ends
};

namespace {

/// One for each stream that this thread made. They are weak, since a stream may end on another thread.
thread_local std::vector<std::weak_ptr<RandomStream::Registration>> registrations;

bool belongs_to_a_stream(const std::shared_ptr<GeneratorImpl>& generator) {
  return std::ranges::any_of(registrations, [&](const auto& weak) {
    const auto registration = weak.lock();
    return registration && registration->own == generator;
  });
}

/// Unrelated to `seed + rank`, which another trial may use as its seed.
uint64_t seed_for_rank(uint64_t seed, int rank) {
  if (rank == 0) return seed;
  std::seed_seq mixer{seed & UINT32_MAX, seed >> 32, static_cast<uint64_t>(rank)};
  return std::mt19937_64(mixer)();
}

Generator choose_generator(std::optional<uint64_t> seed, int rank) {
  if (seed) return Generator(seed_for_rank(*seed, rank));
  if (!belongs_to_a_stream(current_generator())) return default_generator();
  std::random_device entropy;
  return Generator(uint64_t{entropy()} << 32 | entropy());
}

std::shared_ptr<GeneratorImpl> stream_of(const Generator& generator) {
  const GeneratorGuard guard(generator);
  return current_generator();
}

}  // namespace

RandomStream::RandomStream(std::optional<uint64_t> seed, int rank)
    : generator_(choose_generator(seed, rank)),
      registration_(std::make_shared<Registration>(
          Registration{.own = stream_of(generator_), .previous = current_generator()})) {
  std::erase_if(registrations, [](const auto& weak) { return weak.expired(); });
  registrations.push_back(registration_);
  current_generator() = registration_->own;
}

RandomStream::~RandomStream() {
  std::shared_ptr<GeneratorImpl> successor = registration_->previous;
  for (const auto& weak : registrations) {
    const auto other = weak.lock();
    if (!other || other == registration_ || other->previous != registration_->own) continue;
    // `other` was made on top of this stream, so it becomes the thread's, and restores our predecessor.
    other->previous = registration_->previous;
    successor = other->own;
  }
  if (current_generator() == registration_->own) current_generator() = successor;
}

void RandomStream::activate() const {
  const bool made_here = belongs_to_a_stream(registration_->own);
  if (!made_here || belongs_to_a_stream(current_generator())) current_generator() = registration_->own;
}

}  // namespace lockstep::detail
