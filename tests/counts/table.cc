#include "table.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <map>
#include <sstream>

namespace counts {
namespace {

constexpr std::array kColumns = {"Launches",    "Kernels",          "cuBLASLt",
                                 "cuDNN",       "Copies and fills", "MB",
                                 "Allocations", "Host waits",       "Waits for itself"};

constexpr std::array kJsonKeys = {"launches",  "peak_gb",          "kernel_gb",
                                  "scalar_gb", "misaligned_gemms", "layout_copies"};

std::vector<std::optional<double>> json_figures_of(const Count& count) {
  const auto gigabytes = [](int64_t bytes) { return static_cast<double>(bytes) / 1e9; };
  const auto if_counted = [&](double figure) {
    return count.has_kernel_bytes ? std::optional(figure) : std::nullopt;
  };
  return {count.launches(),
          gigabytes(count.peak_bytes),
          if_counted(gigabytes(count.own_bytes(&emulator::Work::bytes))),
          if_counted(gigabytes(count.own_bytes(&emulator::Work::scalar_bytes))),
          count.misaligned_gemms(),
          if_counted(static_cast<double>(count.layout_copies()))};
}

bool is_real_model(const std::string& workload) {
  return workload.starts_with("gpt2_") || workload.starts_with("resnet") || workload == "long_context";
}

/// Rounded up to three significant digits.
double megabytes(int64_t bytes) {
  int64_t unit = 1;
  while (bytes > 1000 * unit) unit *= 10;
  const int64_t units = (bytes + unit - 1) / unit;
  return static_cast<double>(units * unit) / 1e6;
}

/// From the table that has so many columns of figures. Empty if it does not list the workload.
std::vector<double> figures_in(const std::filesystem::path& page, const std::string& workload,
                               size_t columns) {
  const std::string start = "| `" + workload + "` |";
  std::ifstream file(page);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(start)) continue;
    std::istringstream cells(line.substr(start.size()));
    std::vector<double> figures;
    char bar = 0;
    for (double figure = 0; cells >> figure >> bar;) figures.push_back(figure);
    if (figures.size() == columns) return figures;
  }
  return {};
}

}  // namespace

Row::Row(std::string name, const Count& count)
    : workload(std::move(name)), json_figures(json_figures_of(count)) {
  std::optional<double> traffic;
  if (count.has_kernel_bytes) {
    int64_t bytes = 0;
    for (const Step& step : count.steps) bytes += step.work.bytes;
    traffic = megabytes(bytes);
  }
  figures = {count.launches(),
             count.launches() - count.calls_of("cublasLt") - count.calls_of("cudnn"),
             count.calls_of("cublasLt"),
             count.calls_of("cudnn"),
             count.calls_of("cudaMem"),
             traffic,
             count.allocations,
             count.waits,
             count.waits_for_itself ? 1 : 0};
}

std::string table(const std::vector<Row>& rows) {
  std::ostringstream text;
  text << "| Workload |";
  for (const char* column : kColumns) text << ' ' << column << " |";
  text << "\n|---|";
  for (size_t i = 0; i < kColumns.size(); ++i) text << "--:|";
  for (const Row& row : rows) {
    text << "\n| `" << row.workload << "` |";
    for (const std::optional<double>& figure : row.figures)
      figure ? text << ' ' << *figure << " |" : text << " |";
  }
  text << '\n';
  return text.str();
}

std::string json(const Count& count) {
  const std::vector<std::optional<double>> figures = json_figures_of(count);
  std::ostringstream text;
  text.precision(4);
  for (size_t i = 0; i < kJsonKeys.size(); ++i)
    text << (i == 0 ? "{\"" : ", \"") << kJsonKeys[i] << "\": " << figures[i].value_or(0);
  return text.str() + "}\n";
}

std::string details(const std::vector<Step>& steps) {
  struct Total {
    int64_t calls = 0;
    int64_t bytes = 0;
    int64_t scalar_bytes = 0;
  };
  std::map<std::string, Total> totals;
  for (const auto& [op, work] : steps) {
    std::ostringstream key;
    key << op << " | `" << work.name << "` | ";
    if (work.blocks > 0) key << work.blocks << " x " << work.threads;
    Total& total = totals[key.str()];
    ++total.calls;
    total.bytes += work.bytes;
    total.scalar_bytes += work.scalar_bytes;
  }
  std::ostringstream text;
  text << "| Op | Work | Blocks x threads | Calls | MB | Scalar MB |\n|---|---|---|--:|--:|--:|\n";
  for (const auto& [key, total] : totals)
    text << "| " << key << " | " << total.calls << " | " << megabytes(total.bytes) << " | "
         << megabytes(total.scalar_bytes) << " |\n";
  return text.str();
}

std::string excesses(const std::vector<Row>& rows, const std::filesystem::path& page) {
  std::ostringstream text;
  for (const Row& row : rows) {
    const auto compare = [&](const auto& columns, const std::vector<std::optional<double>>& figures) {
      const std::vector<double> limits = figures_in(page, row.workload, columns.size());
      for (size_t i = 0; i < limits.size(); ++i) {
        if (const double figure = figures[i].value_or(0); figure > limits[i])
          text << row.workload << ": " << columns[i] << " rose from " << limits[i] << " to " << figure
               << '\n';
      }
      return !limits.empty();
    };
    if (!compare(kColumns, row.figures))
      throw lockstep::Error(page.string() + " has no row of counts for " + row.workload);
    if (!compare(kJsonKeys, row.json_figures) && is_real_model(row.workload))
      throw lockstep::Error(page.string() + " has no row of JSON figures for " + row.workload);
  }
  return text.str();
}

}  // namespace counts
