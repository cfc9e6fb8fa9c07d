#include <algorithm>
#include <random>

#include <lockstep/core/ops/random.h>
#include <lockstep/training/accelerator/random_stream.h>

namespace lockstep::detail {

struct RandomStream::Claim {
  std::shared_ptr<GeneratorImpl> own;
  std::shared_ptr<GeneratorImpl> previous;
};

namespace {

/// Of the streams that this thread made. They are weak, since a stream may end on another thread.
thread_local std::vector<std::weak_ptr<RandomStream::Claim>> claims;

bool is_claimed(const std::shared_ptr<GeneratorImpl>& generator) {
  return std::ranges::any_of(claims, [&](const auto& weak) {
    const auto claim = weak.lock();
    return claim && claim->own == generator;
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
  if (!is_claimed(current_generator())) return default_generator();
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
      claim_(std::make_shared<Claim>(Claim{.own = stream_of(generator_), .previous = current_generator()})) {
  std::erase_if(claims, [](const auto& weak) { return weak.expired(); });
  claims.push_back(claim_);
  current_generator() = claim_->own;
}

RandomStream::~RandomStream() {
  std::shared_ptr<GeneratorImpl> heir = claim_->previous;
  for (const auto& weak : claims) {
    const auto other = weak.lock();
    if (!other || other == claim_ || other->previous != claim_->own) continue;
    // It came later, so it takes over the thread, and the duty to give it back.
    other->previous = claim_->previous;
    heir = other->own;
  }
  if (current_generator() == claim_->own) current_generator() = heir;
}

void RandomStream::activate() const {
  const bool made_here = is_claimed(claim_->own);
  if (!made_here || is_claimed(current_generator())) current_generator() = claim_->own;
}

}  // namespace lockstep::detail
