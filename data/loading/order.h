#pragma once

// Which samples make up which batch. It is all arithmetic, so any thread can ask about any batch.
//
// An epoch is one sequence of all samples, which depends only on the size, the seed and the epoch. Ranks
// take consecutive slices of it, so a position means the same for any batch size and number of ranks.
//
// Example: 10 samples, no shuffle, batches of 3, 2 ranks. At position 0, rank 0 gets {0, 1, 2} and rank 1
// {3, 4, 5}. At position 6, they get {6, 7} and {8, 9}; with `drop_last` the epoch ends there instead.

#include <cstdint>
#include <vector>

namespace lockstep::detail {

struct DataPosition {
  int64_t epoch = 0;
  /// The samples of this epoch that all ranks together have taken.
  int64_t taken = 0;

  friend bool operator==(DataPosition, DataPosition) = default;
};

/// Checkpoints depend on the sequence of samples and on their seeds, so those may not change between
/// releases.
struct DataOrder {
  int64_t size = 0;
  int64_t batch_size = 1;
  bool shuffle = false;
  bool drop_last = false;
  uint64_t seed = 0;
  int rank = 0;
  int world_size = 1;

  /// The batches from `at` to the end of its epoch.
  int64_t batches_left(DataPosition at) const;
  /// Where all ranks stand once they have taken the batch at `at`.
  DataPosition after(DataPosition at) const;
  /// The index of the sample that comes next at `at`.
  int64_t index(DataPosition at) const;
  /// This rank's part of the batch at `at`. An epoch's last samples are shared evenly, but by so few ranks
  /// that each gets at least two where the batch size allows, since batch norm cannot train on one. The
  /// others get nothing.
  std::vector<int64_t> indices(DataPosition at) const;

  /// Seeds for the random ops of `Dataset::get`, and of collating the batch that starts with that sample.
  uint64_t sample_seed(int64_t epoch, int64_t index) const;
  uint64_t collate_seed(int64_t epoch, int64_t index) const;
};

}  // namespace lockstep::detail
