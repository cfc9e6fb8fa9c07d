#include <algorithm>
#include <bit>
#include <utility>

#include <lockstep/data/loading/order.h>
#include <lockstep/kernels/calls/random.h>

namespace lockstep::detail {
namespace {

// The top bits of the Philox counter. A `Generator` with the same seed has 0 there.
enum class Purpose : uint64_t { Shuffle = 1, Sample = 2, Collate = 3 };

uint64_t random_bits(uint64_t seed, Purpose purpose, int64_t epoch, uint64_t counter) {
  return kernels::Philox(counter, static_cast<uint64_t>(purpose) << 62 | static_cast<uint64_t>(epoch), seed)
      .wide(0);
}

/// A Feistel network permutes the numbers of 2 * `half` bits, and repeating it until the result is below
/// `size` permutes those. Unlike a shuffled table, that needs no memory and no time at an epoch's start.
uint64_t permuted(uint64_t value, uint64_t size, uint64_t seed, int64_t epoch) {
  constexpr uint64_t kRounds = 8;
  constexpr int kLeastHalf = 3;  // narrower networks favour some orders
  const int half = std::max(kLeastHalf, (static_cast<int>(std::bit_width(size - 1)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    uint64_t left = value >> half;
    uint64_t right = value & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      left ^= random_bits(seed, Purpose::Shuffle, epoch, round << 32 | right) & mask;
      std::swap(left, right);
    }
    value = left << half | right;
  } while (value >= size);
  return value;
}

/// min(count * each, most), without overflow.
int64_t capped_product(int64_t count, int64_t each, int64_t most) {
  return count <= most / each ? count * each : most;
}

}  // namespace

int64_t DataOrder::batches_left(DataPosition at) const {
  const int64_t left = size - at.taken;
  if (drop_last) return left / batch_size / world_size;
  return left == 0 ? 0 : (left - 1) / batch_size / world_size + 1;
}

DataPosition DataOrder::after(DataPosition at) const {
  return {at.epoch, at.taken + capped_product(world_size, batch_size, size - at.taken)};
}

int64_t DataOrder::index(DataPosition at) const {
  return shuffle ? static_cast<int64_t>(permuted(at.taken, size, seed, at.epoch)) : at.taken;
}

std::vector<int64_t> DataOrder::indices(DataPosition at) const {
  const int64_t count = after(at).taken - at.taken;
  const int64_t needed = (count - 1) / batch_size + 1;
  const int64_t ranks = std::max<int64_t>({needed, std::min<int64_t>(count / 2, world_size), 1});
  const auto start_of = [&](int64_t r) {
    return r >= ranks ? count : r * (count / ranks) + std::min(r, count % ranks);
  };
  const int64_t first = at.taken + start_of(rank);
  std::vector<int64_t> result(static_cast<size_t>(start_of(rank + 1) - start_of(rank)));
  for (int64_t i = 0; i < std::ssize(result); ++i) result[i] = index({at.epoch, first + i});
  return result;
}

uint64_t DataOrder::sample_seed(int64_t epoch, int64_t index) const {
  return random_bits(seed, Purpose::Sample, epoch, index);
}

uint64_t DataOrder::collate_seed(int64_t epoch, int64_t index) const {
  return random_bits(seed, Purpose::Collate, epoch, index);
}

}  // namespace lockstep::detail
