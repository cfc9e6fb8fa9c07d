#pragma once

#include <lockstep/data/loader.h>

namespace lockstep::detail {

/// Whether all ranks share one position in `loader`. Otherwise each has its own.
bool is_sharded(const data::DataLoader& loader);

}  // namespace lockstep::detail
