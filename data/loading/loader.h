#pragma once

#include <lockstep/data/loader.h>

namespace lockstep::detail {

/// Whether all ranks share one position in `loader`. Otherwise each has its own.
bool is_sharded(const data::DataLoader& loader);

/// In words, with all that decides which samples come next.
std::string describe_position(const data::DataLoader& loader);
/// By this process, since the loader was made.
int64_t batches_taken(const data::DataLoader& loader);

uint64_t seed_of(const data::DataLoader& loader);

}  // namespace lockstep::detail
