#include <iostream>
#include <mutex>
#include <set>
#include <string_view>

#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/kernels/runtime/fallback.h>
#include <lockstep/kernels/runtime/trace.h>

namespace lockstep::kernels {

void note_fallback(const char* what, const std::function<std::string()>& describe) {
  if (current_tracer != nullptr) current_tracer->count_fallback(what);
  static std::mutex mutex;
  static auto* const said = new std::set<std::string_view>;  // never destroyed: threads may outlive main
  const std::lock_guard lock(mutex);
  if (!said->insert(what).second) return;
  std::cerr << detail::concat("lockstep: fallback: ", what, ", which is slower (first for ", describe(),
                              "; a Profiler counts all)\n");
}

}  // namespace lockstep::kernels
