#!/usr/bin/env bash
# Runs jobs under a real Slurm of two emulated nodes. The cluster has namespaces of its own, with nothing but
# loopback and with its files in memory, so it ends with this script and changes nothing outside.
# Usage: slurm_test.sh BIN_FOLDER [CASE...]
# shellcheck disable=SC2016  # the jobs' own shells expand these variables
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

skip() {
  echo "Skipped: $*"
  exit 77
}

if (($$ != 1)) || [[ ${LOCKSTEP_SLURM_TEST:-} != inside ]]; then
  for tool in munged slurmctld slurmd sbatch ip unshare; do
    command -v "$tool" >/dev/null || skip "$tool is not installed"
  done
  ((EUID == 0)) || skip "Slurm's daemons need root"
  isolated=(unshare --net --mount --uts --ipc --pid --mount-proc --fork --kill-child)
  "${isolated[@]}" true || skip "this user cannot make namespaces"
  LOCKSTEP_SLURM_TEST=inside exec "${isolated[@]}" bash "$0" "$@"
fi

root=$(realpath "$(dirname "$0")/../..")
bin=$(realpath "$1")
shift
mount -t tmpfs -o mode=755 tmpfs /run
export TMPDIR=/run
# shellcheck source=tests/support/shell.sh
source "$root/tests/support/shell.sh"
# When process 1 ends, the kernel kills all others and drops the mounts. It gets only signals that it traps.
trap - EXIT
trap 'exit 130' INT TERM
cd "$scratch"

readonly script=$root/samples/slurm/train.sbatch forever=1000000000
unset "${!SLURM_@}" "${!SBATCH_@}" "${!SRUN_@}" "${!SQUEUE_@}" "${!SCANCEL_@}" "${!SINFO_@}"
unset RANK WORLD_SIZE MASTER_ADDR MASTER_PORT LOCKSTEP_PORT LOCKSTEP_TOKEN
export PATH=$bin:$PATH SLURM_CONF=$scratch/slurm.conf OMP_NUM_THREADS=1
touch log
failure_log=$scratch/log
id=

fail_with_daemons() {
  tail -n 20 ./*.log >&2
  fail "$@"
}

eventually() {
  local deadline=$((SECONDS + 180))
  until "$@"; do
    ((SECONDS < deadline)) || fail_with_daemons "it never came true that $*"
    sleep 0.1
  done
}

has_lines() { [[ $(grep -cE -- "$2" log) == "$1" ]]; }
expect_lines() { has_lines "$@" || fail "expected $1 lines like '$2'"; }
nodes_are_idle() { [[ $(sinfo --noheader --format='%D %T') == '2 idle' ]]; }

start_cluster() {
  ip link set lo up
  # Slurm resolves with AI_ADDRCONFIG, for which 127.0.0.1 does not count as an address.
  ip address add 127.0.0.2/8 dev lo
  hostname head
  printf '127.0.0.%s\n' '1 localhost' '2 head' '11 node1' '12 node2' >hosts
  mount --bind hosts /etc/hosts
  [[ ! -d /sys/fs/cgroup ]] || mount -t tmpfs tmpfs /sys/fs/cgroup

  # slurmd must not ask systemd for a cgroup. Old versions cannot be told so, but leave version 1 alone.
  local version node plugin=disabled
  version=$(slurmd -V)
  echo "$version"
  version=${version##* }
  ((${version%%.*} >= 24)) || plugin=cgroup/v1
  echo "CgroupPlugin=$plugin" >cgroup.conf
  # A requeued job waits for cred_expire. KillOnBadExit is a default that the job script has to override.
  # Unlike proctrack/linuxproc, proctrack/pgid kills the srun of a batch shell that has ended.
  cat >slurm.conf <<END
ClusterName=lockstep
SlurmctldHost=head
SlurmUser=root
AuthInfo=cred_expire=10
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/spool-%n
SlurmctldPidFile=$scratch/slurmctld.pid
SlurmdPidFile=$scratch/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
KillOnBadExit=1
NodeName=node1 Port=6821 CPUs=4
NodeName=node2 Port=6822 CPUs=4
PartitionName=all Nodes=ALL Default=YES
END
  mkdir state spool-node{1,2} /run/munge
  (umask 077 && head -c 128 /dev/urandom >munge.key)
  munged --foreground --key-file="$scratch/munge.key" --seed-file="$scratch/munge.seed" >munged.log 2>&1 &
  eventually test -S /run/munge/munge.socket.2
  slurmctld -D >slurmctld.log 2>&1 &
  eventually is_listening 6817
  for node in node1 node2; do
    unshare --uts sh -c 'hostname "$0" && exec slurmd -D -N "$0"' "$node" >"$node.log" 2>&1 &
  done
  eventually nodes_are_idle
}

is_listening() { [[ -n $(ss --no-header --listening --tcp "sport = $1") ]]; }

# submit ARGUMENT...: sets $id.
submit() {
  : >log
  id=$(sbatch --parsable --output=log "$@")
}

field() { scontrol --oneliner show job "$id" | grep -oP " $1=\K\S+"; }
has_ended() { [[ $(field JobState) =~ ^(COMPLETED|FAILED|CANCELLED|TIMEOUT|NODE_FAIL)$ ]]; }

# finish STATE: waits for the job.
finish() {
  eventually has_ended
  [[ $(field JobState) == "$1" ]] || fail_with_daemons "the job ended as $(field JobState), not $1"
}

# batch NODES TASKS_PER_NODE COMMANDS: runs a job that must succeed.
batch() {
  submit --nodes="$1" --ntasks-per-node="$2" --ntasks=$(($1 * $2)) --wrap="set -e; $3"
  finish COMPLETED
}

expect_ranks() { expect_lines "$1" "^\[[0-9]\] of $1 has the same weights after step 3\$"; }

is_documented() {
  # The page's first block of code.
  diff "$script" <(awk '/^```/ { if (inside) exit; inside = 1; next } inside' "$root/docs/slurm.md") ||
    fail "the script in docs/slurm.md differs from $script"
}

runs_alone_without_srun() {
  batch 2 2 'lockstep_test_job 3'
  expect_ranks 1
  expect_lines 1 '^lockstep: this process runs alone: the Slurm job has 4 tasks.*with srun$'
  batch 1 1 'lockstep_test_job 3'
  expect_ranks 1
  expect_lines 0 'runs alone'
}

runs_under_srun() {
  # Without a batch job, and with PMI's variables beside Slurm's.
  srun --nodes=1 --ntasks=3 --mpi=pmi2 lockstep_test_job 3 >log 2>&1 </dev/null || fail "srun failed"
  expect_ranks 3
  # The last two steps are smaller than the job.
  batch 2 2 'MASTER_ADDR=node1 srun lockstep_test_job 3
             srun --nodes=1 --ntasks=2 lockstep_test_job 3
             srun --nodes=1 --ntasks=1 lockstep_test_job 3'
  for ranks in 4 2 1; do expect_ranks "$ranks"; done
  expect_lines 0 'runs alone'
}

asks_for_the_address_on_two_nodes() {
  submit --nodes=2 --ntasks-per-node=1 --wrap='srun --kill-on-bad-exit=0 lockstep_test_job 3'
  finish FAILED
  expect_lines 2 'the job runs on several machines; set MASTER_ADDR'
}

runs_under_lockstep_run() {
  batch 1 3 'lockstep-run -n 3 -- lockstep_test_job 3'
  expect_ranks 3
  batch 2 1 'LOCKSTEP_TOKEN=secret srun sh -c "exec lockstep-run -n 2 --nnodes \$SLURM_NNODES \
             --node-rank \$SLURM_NODEID --master-addr node1 --master-port 20000 -- lockstep_test_job 3"'
  expect_ranks 4
}

runs_under_mpiexec() {
  if ! command -v mpiexec.hydra >/dev/null; then
    echo "Left out: MPICH's mpiexec is not installed"
    return
  fi
  # It starts one proxy on each node through srun, so the ranks inherit Slurm's variables for two tasks.
  batch 2 2 'MASTER_ADDR=node1 mpiexec.hydra sh -c "hostname; exec lockstep_test_job 3"'
  expect_ranks 4
  expect_lines 2 '^node1$'
  expect_lines 2 '^node2$'
}

names_a_killed_rank() {
  submit --nodes=2 --ntasks-per-node=2 \
    --wrap="MASTER_ADDR=node1 srun --kill-on-bad-exit=0 lockstep_test_job $forever"
  eventually has_lines 4 'is process'
  kill -KILL "$(sed -n 's/^\[2\] is process //p' log)"
  finish FAILED
  expect_lines 3 '^\[[013]\] rank 2 died'
}

# submit_script OUT OPTION...: the documented script trains two_models on four ranks, and waits for a save.
# So that no signal can come too late, the first run has no end; a restarted one ends 5 steps after its save.
submit_script() {
  cat >train <<'END'
#!/usr/bin/env bash
steps=$1 saves=$2/checkpoints
if ((${SLURM_RESTART_COUNT:-0} > 0)); then
  steps=$(($(grep -oP '"steps": \K\d+' "$saves/$(<"$saves/latest")/manifest.json") + 5))
fi
exec two_models --device cpu --steps "$steps" --out "${@:2}"
END
  submit --ntasks-per-node=2 --cpus-per-task=1 --gres=none "${@:2}" "$script" bash train "$forever" "$1"
  eventually has_saved "$1"
}

has_saved() {
  ! has_ended || fail_with_daemons "the job ended by itself"
  [[ -e $1/checkpoints/latest ]]
}

stopped_step() { grep -oP 'Stopped after step \K\d+' log || fail "it did not stop and save"; }

# expect_same_bits OUT: the job stops, is requeued once, and ends as an unbroken run does.
expect_same_bits() {
  finish COMPLETED
  [[ $(field Restarts) == 1 ]] || fail "the job was restarted $(field Restarts) times"
  local stop file
  stop=$(stopped_step)
  # A fresh start would also give the same bits, but would have moved the first run's saves aside.
  [[ ! -e $1/checkpoints/previous-1 ]] || fail "it did not resume"
  lockstep-run -n 4 -- two_models --device cpu --steps $((stop + 5)) --out "$1-unbroken" >>log 2>&1 ||
    fail "the unbroken run failed"
  for file in final.safetensors metrics.jsonl; do
    cmp "$1/$file" "$1-unbroken/$file" || fail "$file differs"
  done
  echo "Stopped after step $stop, requeued, and the same bytes after step $((stop + 5))."
}

resumes_after_a_warning() {
  submit_script warned
  # As with the script's --signal, the ranks get it and the batch shell does not.
  scancel --signal=TERM "$id"
  expect_same_bits warned
}

stays_cancelled() {
  submit_script cancelled
  scancel "$id"
  finish CANCELLED
  eventually nodes_are_idle
  [[ $(field JobState)/$(field Restarts) == CANCELLED/0 ]] || fail "the job came back"
  expect_lines 1 'Stopped after step'
}

# The remaining cases are slow, and run only when they are named.

resumes_when_slurm_requeues_it() {
  submit_script requeued
  scontrol requeue "$id"
  expect_same_bits requeued
}

# With a limit of 6 minutes, the script's warning is due within the first.
resumes_after_the_time_limit_warning() {
  submit_script timed --time=6
  expect_same_bits timed
}

(($# > 0)) || set -- is_documented runs_alone_without_srun runs_under_srun asks_for_the_address_on_two_nodes \
  runs_under_lockstep_run runs_under_mpiexec names_a_killed_rank resumes_after_a_warning stays_cancelled
start_cluster
for case in "$@"; do
  echo "== $case, at $SECONDS s"
  "$case"
done
echo "All passed in $SECONDS s."
