#pragma once

#include <filesystem>

#include <lockstep/training/tracker.h>

namespace lockstep::detail {

/// The packed settings in the file that `wandb agent` writes for a trial:
///
///     wandb_version: 1
///     lr:
///       value: 0.01
training::Config read_agent_file(const std::filesystem::path& path);

}  // namespace lockstep::detail
