// lockstep-run: starts one process for each rank on this machine, and ends them together.
#include <algorithm>
#include <string_view>

#include <CLI/CLI.hpp>

#include <lockstep/dist/launcher/process.h>
#include <lockstep/dist/launcher/supervisor.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/version.h>

namespace {

using namespace lockstep;

constexpr int kBadUsage = 2;

void check(const launcher::Launch& launch, bool has_address, bool has_node_rank) {
  if (launch.command.empty())
    detail::fail("there is no program to run; write: lockstep-run -n 2 -- PROGRAM ARGS");
  if (launch.node_rank >= launch.nodes)
    detail::fail("--node-rank is ", launch.node_rank, ", but must be below --nnodes, which is ",
                 launch.nodes);
  if (launch.nodes > 1 && !(has_address && has_node_rank))
    detail::fail("several machines need --master-addr, and each its own --node-rank");
  if (!(launch.grace >= 0 && launch.grace <= 1e6))
    detail::fail("--grace is ", launch.grace, ", but must be from 0 to 1000000 seconds");
}

}  // namespace

int main(int argc, char** argv) {
  launcher::Launch launch;
  CLI::App app("Runs the program that follows -- once for each rank on this machine.", "lockstep-run");
  app.footer(
      "Example: lockstep-run -n 2 -- ./train --epochs 3\n"
      "On several machines, set LOCKSTEP_TOKEN to the same secret on each.");
  app.set_version_flag("--version", "lockstep-run " LOCKSTEP_VERSION);
  app.option_defaults()->always_capture_default();
  app.add_option("-n,--nproc-per-node", launch.ranks_per_node, "Ranks on each machine")
      ->check(CLI::Range(1, 1024));
  app.add_option("--nnodes", launch.nodes, "Machines")->check(CLI::Range(1, 65536));
  const auto* node_rank =
      app.add_option("--node-rank", launch.node_rank, "This machine's number")->check(CLI::Range(0, 65535));
  const auto* address = app.add_option("--master-addr", launch.master_addr, "An address of machine 0");
  app.add_option("--master-port", launch.master_port, "By default a free one on one machine, and else 29500")
      ->check(CLI::Range(1, 65535));
  app.add_option(
      "--grace", launch.grace,
      "Seconds for the other ranks to end after one fails, before SIGTERM and again before SIGKILL");

  // CLI11 would split a word such as "[a,b]", so it never sees the program's.
  char** const end = argv + argc;
  char** const dashes = std::find(argv, end, std::string_view("--"));
  if (dashes != end) launch.command.assign(dashes + 1, end);
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
    check(launch, address->count() != 0, node_rank->count() != 0);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ExtrasError& error) {
    launcher::say(detail::concat(error.what(), "; the program and its arguments go after --"));
    return kBadUsage;
  } catch (const std::exception& error) {
    launcher::say(error.what());
    return kBadUsage;
  }

  try {
    return launcher::run(launch);
  } catch (const launcher::StartError& error) {
    launcher::say(error.what());
    return error.status;
  } catch (const std::exception& error) {
    launcher::say(error.what());
    return 1;
  }
}
