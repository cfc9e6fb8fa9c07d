#pragma once

// Counts as Markdown tables, and as JSON.

#include <filesystem>
#include <optional>

#include "count.h"

namespace counts {

/// A workload's figures, by column. One that was not counted is empty.
struct Row {
  std::string workload;
  std::vector<std::optional<double>> figures;
  std::vector<std::optional<double>> json_figures;

  Row(std::string name, const Count& count);
};

std::string table(const std::vector<Row>& rows);

/// One line, with the keys that docs/performance.md explains. Needs the kernels' bytes.
std::string json(const Count& count);

/// One line for each op, kernel and launch shape.
std::string details(const std::vector<Step>& steps);

/// A line for each figure that is above the one in the same row and column of the tables in `page`. Only the
/// first table has to list every workload.
std::string excesses(const std::vector<Row>& rows, const std::filesystem::path& page);

}  // namespace counts
