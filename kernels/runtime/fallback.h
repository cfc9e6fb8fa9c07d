#pragma once

#include <functional>
#include <string>

namespace lockstep::kernels {

/// Reports that a vendor's library did not take work that it was offered, so that a slower path of ours does
/// it. A running profiler counts every time. The first time in the process, a line on stderr gives `what`,
/// a string literal, and the result of `describe`. scripts/gpu-check collects those lines.
void note_fallback(const char* what, const std::function<std::string()>& describe);

}  // namespace lockstep::kernels
