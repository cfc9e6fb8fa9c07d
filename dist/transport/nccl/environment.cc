#include <cstdlib>
#include <cstring>
#include <fstream>

#include <lockstep/dist/transport/nccl/environment.h>
#include <lockstep/kernels/runtime/environment.h>

namespace lockstep::detail {
namespace {

// What NCCL will use: the variable, or else the first line NAME=VALUE in the user's file or the system's.
std::string setting(const std::string& name) {
  if (const auto value = environment_variable(name.c_str())) return *value;
  const std::string own_file = environment_variable("NCCL_CONF_FILE")
                                   .value_or(environment_variable("HOME").value_or("") + "/.nccl.conf");
  for (const std::string& path : {own_file, std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with(name + '=')) return line.substr(name.size() + 1);
    }
  }
  return {};
}

}  // namespace

std::string prepare_nccl_environment() {
  if (const std::string blocking = setting("NCCL_COMM_BLOCKING"); !blocking.empty() && blocking != "0")
    return "NCCL_COMM_BLOCKING is set, and with it a dead rank would hang the others; unset it";
  if (!setting("NCCL_COMM_ID").empty())
    return "NCCL_COMM_ID is set, but each communicator needs an id of its own; unset it";
  // With NVLS an NVSwitch does the sums, in an order that differs between runs, so a resumed run would not
  // have the unbroken run's bits.
  const std::string algorithms = setting("NCCL_ALGO");  // after a ^, those to leave out
  const bool wants_nvls = !algorithms.starts_with('^') && strcasestr(algorithms.c_str(), "nvls") != nullptr;
  if (setting("NCCL_NVLS_ENABLE").empty() && !wants_nvls) setenv("NCCL_NVLS_ENABLE", "0", 1);
  return {};
}

}  // namespace lockstep::detail
