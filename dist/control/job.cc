#include <array>
#include <charconv>
#include <iostream>

#include <lockstep/dist/control/job.h>
#include <lockstep/kernels/runtime/environment.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

constexpr const char* kOp = "init_process_group";
constexpr int kMostRanks = 1 << 16;
constexpr size_t kLongestToken = 256;
constexpr double kLongestTimeout = 1e7;

/// The names of a launcher's variables.
struct Launcher {
  const char* rank;
  const char* world_size;
  const char* local_rank;
  const char* local_size;
  std::array<const char*, 2> job_id;  ///< tells jobs apart where no token is set
};

// torchrun's restart count is no part of the id, because it can differ between the machines of one job.
constexpr Launcher kPlain{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", {"TORCHELASTIC_RUN_ID"}};
constexpr Launcher kOpenMpi{"OMPI_COMM_WORLD_RANK",
                            "OMPI_COMM_WORLD_SIZE",
                            "OMPI_COMM_WORLD_LOCAL_RANK",
                            "OMPI_COMM_WORLD_LOCAL_SIZE",
                            {"PMIX_NAMESPACE"}};
constexpr Launcher kMvapich{"MV2_COMM_WORLD_RANK",
                            "MV2_COMM_WORLD_SIZE",
                            "MV2_COMM_WORLD_LOCAL_RANK",
                            "MV2_COMM_WORLD_LOCAL_SIZE",
                            {}};
constexpr Launcher kPmi{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", {"PMI_JOBID"}};
constexpr Launcher kSlurm{
    "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", nullptr, {"SLURM_JOB_ID", "SLURM_STEP_ID"}};

/// Variables that give a rank under launchers whose other variables are not read.
constexpr std::array kUnknownLaunchers{"PMIX_RANK",   "PMI_ID",         "PALS_RANKID",
                                       "ALPS_APP_PE", "FLUX_TASK_RANK", "JSM_NAMESPACE_RANK"};

/// `given`, or else the variable's value.
template <class T>
std::optional<T> number(const char* name, std::optional<T> given = {}) {
  const std::optional<std::string> text = environment_variable(name);
  if (given || !text) return given;
  T value{};
  const char* end = text->data() + text->size();
  const auto parsed = std::from_chars(text->data(), end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end)
    fail(kOp, ": ", name, " is '", *text, "', but must be a ", std::is_integral_v<T> ? "whole " : "",
         "number");
  return value;
}

/// Slurm also gives a rank to a batch script and to `salloc`'s shell. Each is one process, whatever the job
/// asked for.
bool is_slurm_task() {
  constexpr int64_t kFirstSpecialStep = 0xfffffff0;
  if (environment_variable(kSlurm.rank) != "0") return true;
  if (const std::optional<std::string> text = environment_variable("SLURM_STEP_ID")) {
    int64_t step = -1;  // a name such as "batch" leaves it so
    std::from_chars(text->data(), text->data() + text->size(), step);
    return step >= 0 && step < kFirstSpecialStep;
  }
  return environment_variable("SLURM_STEP_NUM_TASKS") || environment_variable("SLURM_STEP_NUM_NODES");
}

/// Innermost first: torchrun may run under mpirun, and either within a Slurm job. Nothing if no variable
/// gives a rank.
std::optional<Launcher> find_launcher() {
  const auto variable = environment_variable;
  for (const Launcher& launcher : {kPlain, kOpenMpi, kMvapich}) {
    if (variable(launcher.rank)) return launcher;
  }
  Launcher slurm = kSlurm;
  if (variable("SLURM_STEP_NUM_TASKS")) slurm.world_size = "SLURM_STEP_NUM_TASKS";
  if (!variable(slurm.rank)) return variable(kPmi.rank) ? std::optional(kPmi) : std::nullopt;
  // srun itself may set PMI's rank and size, and then only its own variables give the local rank.
  const bool is_from_srun = !variable(kPmi.local_rank) && variable(kPmi.rank) == variable(slurm.rank) &&
                            variable(kPmi.world_size) == variable(slurm.world_size);
  if (variable(kPmi.rank) && !is_from_srun) return kPmi;
  return slurm;
}

/// For a process that is about to run alone: throws if a launcher that we cannot read has made it one of
/// several ranks. Such a launcher's rank 0 may be its only task, so that one is only told.
void refuse_unknown_launcher() {
  for (const char* name : kUnknownLaunchers) {
    const std::optional<std::string> rank = environment_variable(name);
    if (!rank) continue;
    const std::string problem = concat(name, " is ", *rank,
                                       ", but this launcher's world size is unknown; set RANK, "
                                       "WORLD_SIZE and LOCAL_RANK from its variables");
    if (rank != "0") fail(kOp, ": ", problem);
    std::cerr << concat("lockstep: this process runs alone: ", problem, '\n');
    return;
  }
}

void check_range(const char* what, int value, int low, int high) {
  if (value < low || value > high)
    fail(kOp, ": ", what, " is ", value, ", but must be from ", low, " to ", high);
}

/// Whether this is the only process that a scheduler or an MPI launcher has started.
bool is_only_task(const Launcher& launcher) {
  if (launcher.rank == std::string_view(kPlain.rank) || environment_variable(launcher.rank) != "0")
    return false;
  const std::string size = environment_variable(launcher.world_size).value_or("1");
  if (size == "1") return true;
  if (launcher.rank != std::string_view(kSlurm.rank) || is_slurm_task()) return false;
  std::cerr << concat("lockstep: this process runs alone: the Slurm job has ", size,
                      " tasks, but SLURM_STEP_NUM_TASKS is not set; start the program with srun\n");
  return true;
}

int find_port(const dist::ProcessGroupOptions& options, int fallback) {
  if (const std::optional<int> port = number("LOCKSTEP_PORT", options.master_port)) return *port;
  const int port = number<int>("MASTER_PORT").value_or(fallback);
  check_range("MASTER_PORT", port, 1, UINT16_MAX);
  if (environment_variable("TORCHELASTIC_USE_AGENT_STORE") != "True") return port;
  // torchrun's own store listens there, and the next job's probably on the next port. So ours is far away.
  constexpr int kFirstPort = 1024;
  constexpr int kPorts = UINT16_MAX + 1 - kFirstPort;
  constexpr int kDistance = 10007;
  return kFirstPort + (port - kFirstPort - kDistance + kPorts) % kPorts;
}

std::string find_token(const Launcher& launcher) {
  if (const std::optional<std::string> token = environment_variable("LOCKSTEP_TOKEN")) return *token;
  std::string id;
  for (const char* name : launcher.job_id) {
    if (const std::optional<std::string> part = environment_variable(name)) id += *part + "/";
  }
  return id.substr(0, kLongestToken);
}

bool spans_machines(const Launcher& launcher, int world_size) {
  if (launcher.local_size == nullptr) return number<int>("SLURM_STEP_NUM_NODES").value_or(1) > 1;
  return number<int>(launcher.local_size).value_or(world_size) < world_size;
}

}  // namespace

Job describe_job(const dist::ProcessGroupOptions& options) {
  Job job;
  job.timeout = options.timeout
                    ? *options.timeout
                    : dist::Seconds(number<double>("LOCKSTEP_TIMEOUT").value_or(job.timeout.count()));
  check_timeout(kOp, job.timeout);
  const auto alone = [&] {
    job.local_rank = options.local_rank.value_or(0);
    check_range("the local rank", job.local_rank, 0, kMostRanks - 1);
    return job;
  };
  if (options.world_size == 1 && options.rank.value_or(0) == 0) return alone();

  const std::optional<Launcher> found = find_launcher();
  const Launcher launcher = found.value_or(kPlain);
  if (!options.rank && !options.world_size) {
    if (!found && !environment_variable(kPlain.world_size)) refuse_unknown_launcher();
    if (is_only_task(launcher)) {
      refuse_unknown_launcher();
      return alone();
    }
  }
  const std::optional<int> world_size = number(launcher.world_size, options.world_size);
  const std::optional<int> rank = number(launcher.rank, options.rank);
  if (rank && !world_size)
    fail(kOp, ": this is rank ", *rank, ", but the world size is unknown; set ", launcher.world_size);
  job.world_size = world_size.value_or(1);
  check_range("the world size", job.world_size, 1, kMostRanks);
  if (!rank && job.world_size > 1)
    fail(kOp, ": the world size is ", job.world_size, ", but the rank is unknown; set ", launcher.rank);
  job.rank = rank.value_or(0);
  check_range("the rank", job.rank, 0, job.world_size - 1);
  job.local_rank = number(launcher.local_rank, options.local_rank).value_or(job.rank);
  check_range("the local rank", job.local_rank, 0, kMostRanks - 1);
  if (job.world_size == 1) return job;

  const std::optional<std::string> address =
      options.master_addr ? options.master_addr : environment_variable("MASTER_ADDR");
  if (!address && spans_machines(launcher, job.world_size))
    fail(kOp, ": the job runs on several machines; set MASTER_ADDR on all of them to an address of rank 0's");
  job.master_addr = address.value_or(job.master_addr);
  job.master_port = find_port(options, job.master_port);
  check_range("the port", job.master_port, 1, UINT16_MAX);
  job.token = options.token ? *options.token : find_token(launcher);
  if (job.token.size() > kLongestToken)
    fail(kOp, ": the token has ", job.token.size(), " bytes, but may have at most ", kLongestToken);
  // The launcher knows the ranks only by the numbers that it gave them.
  if (!options.rank) job.launcher_mailbox = environment_variable("LOCKSTEP_LAUNCHER").value_or("");
  return job;
}

void check_timeout(const char* op, dist::Seconds timeout) {
  if (!(timeout.count() > 0 && timeout.count() <= kLongestTimeout))
    fail(op, ": the timeout is ", timeout.count(), " s, but must be above 0 and at most ", kLongestTimeout);
}

std::string name_ranks(const std::vector<int>& ranks) {
  constexpr size_t kShortestRange = 5;
  std::vector<std::string> parts;
  for (size_t begin = 0, end = 0; begin < ranks.size(); begin = end) {
    for (end = begin + 1; end < ranks.size() && ranks[end] == ranks[end - 1] + 1;) ++end;
    if (end - begin < kShortestRange) end = begin + 1;
    parts.push_back(end == begin + 1 ? concat(ranks[begin]) : concat(ranks[begin], " to ", ranks[end - 1]));
  }
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < parts.size(); ++i)
    text += (i == 0 ? "" : i + 1 == parts.size() ? " and " : ", ") + parts[i];
  return text;
}

}  // namespace lockstep::detail
