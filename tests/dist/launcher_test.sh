#!/usr/bin/env bash
# Usage: launcher_test.sh BIN_FOLDER CASE [ARGUMENT]
# shellcheck disable=SC2016  # the ranks' own shells expand these variables
set -euo pipefail
# shellcheck source=tests/support/shell.sh
source "$(dirname "$0")/../support/shell.sh"

bin=$(realpath "$1")
readonly run=$bin/lockstep-run job=$bin/lockstep_test_job forever=1000000000
export OMP_NUM_THREADS=1
launcher=
namespaces=()

clean_up() {
  [[ -z $launcher ]] || kill -KILL "$launcher"
  for name in "${namespaces[@]}"; do ip netns delete "$name"; done
  rm -rf "$scratch"
}
trap clean_up EXIT
cd "$scratch"
touch log
failure_log=$scratch/log

skip() {
  echo "Skipped: $*"
  exit 77
}

# start ARGUMENT...: runs the launcher in the background, where a shell would have it ignore SIGINT.
start() {
  : >log
  env --default-signal=INT "$run" "$@" >>log 2>&1 &
  launcher=$!
}

# finish STATUS: waits for the launcher.
finish() {
  local status=0
  wait "$launcher" || status=$?
  launcher=
  ((status == $1)) || fail "the launcher exited with $status, not $1"
}

eventually() {
  local deadline=$((SECONDS + 120))
  until "$@"; do
    ((SECONDS < deadline)) || fail "it never came true that $*"
    sleep 0.02
  done
}

has_lines() { [[ $(grep -cE -- "$2" log) == "$1" ]]; }
expect_lines() { has_lines "$@" || fail "expected $1 lines like '$2'"; }
logged_pids() { sed -n 's/.*is process //p' log; }
state_of() { sed 's/.*) \(.\).*/\1/' "/proc/$1/stat" 2>/dev/null || echo gone; }
is_in_state() { [[ $(state_of "$2") =~ ^($1)$ ]]; }

expect_no_process_left() {
  for pid in $(logged_pids); do is_in_state gone "$pid" || fail "process $pid is left"; done
}

# Adds a network namespace with nothing but loopback. Other launchers run in one too, because they listen on
# every interface.
add_host() {
  local name=lockstep-${scratch##*.}-${#namespaces[@]}
  ip netns add "$name" || skip "this user cannot make network namespaces"
  namespaces+=("$name")
  ip -n "$name" link set lo up
}

# A rank that ignores requests to stop, and has a child that does too.
readonly stubborn='trap "" INT TERM; sleep 1000 & echo "is process $! $$"'

trains() {
  start -n 3 -- "$job" 3
  finish 0
  expect_lines 3 '^\[[012]\] of 3 has the same weights after step 3$'
  "$job" 2 >log
  expect_lines 1 'of 1 has the same weights'
}

passes_words_input_and_variables() {
  "$run" -- printf '<%s>' 'a b' '$HOME' '*' '' -n -- '[x,y]' >log
  [[ $(<log) == '<a b><$HOME><*><><-n><--><[x,y]>' ]] || fail "the arguments changed"
  echo typed | "$run" -n 2 -- sh -c 'echo "$RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR <$(cat)>"' >log
  expect_lines 1 '^0 0 2 127.0.0.1 <typed>$'
  expect_lines 1 '^1 1 2 127.0.0.1 <>$'
  LOCKSTEP_TOKEN=secret "$run" -n 2 --nnodes 3 --node-rank 2 --master-addr first --master-port 4000 -- \
    sh -c 'echo "$RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR:$MASTER_PORT $LOCKSTEP_TOKEN"' >log
  expect_lines 2 '^(4 0|5 1) 6 first:4000 secret$'

  for _ in 1 2; do "$run" -n 2 -- printenv LOCKSTEP_TOKEN; done >log
  [[ $(sort -u log | wc -l) == 2 ]] || fail "each job should have one token of its own"
  [[ $(OMP_NUM_THREADS=7 "$run" -- printenv OMP_NUM_THREADS) == 7 ]] || fail "OMP_NUM_THREADS was replaced"
  unset OMP_NUM_THREADS
  "$run" -n 2 -- printenv OMP_NUM_THREADS >log
  expect_lines 2 "^$(($(nproc) > 1 ? $(nproc) / 2 : 1))\$"
}

# expect_refusal STATUS TEXT ARGUMENT...
expect_refusal() {
  start "${@:3}"
  finish "$1"
  expect_lines 1 ''
  expect_lines 1 "^lockstep-run: .*$2"
}

refuses_bad_usage() {
  expect_refusal 2 'no program' -n 2
  expect_refusal 2 'go after --' -n 2 true
  expect_refusal 2 'nproc-per-node' -n 0 -- true
  expect_refusal 2 'must be below --nnodes' --node-rank 1 -- true
  expect_refusal 2 'need --master-addr' --nnodes 2 --node-rank 0 -- true
  expect_refusal 2 'master-port' --master-port 70000 -- true
  expect_refusal 2 'grace' --grace nan -- true
  expect_refusal 127 "cannot run 'no-such-program'" -n 2 -- no-such-program
  echo 'echo a shell ran this' >script
  chmod +x script
  expect_refusal 126 'Exec format error' -- ./script
  "$run" --help >log
  expect_lines 1 '^ +--master-addr'
  "$run" --version >log
  expect_lines 1 '^lockstep-run [0-9]+\.[0-9]+\.[0-9]+$'
}

reports_the_first_failure() {
  start -n 3 --grace 0.1 -- sh -c "$stubborn"'; until [ "$RANK" = 1 ] && [ -e go ]; do sleep 0.02; done; exit 7'
  eventually has_lines 3 'is process'
  touch go
  finish 7
  expect_lines 2 '^lockstep-run: killing rank [02]$'
  expect_lines 1 '^lockstep-run: rank 1 failed first: it exited with status 7$'
  expect_no_process_left
}

reports_a_rank_that_threw_though_it_exits_last() {
  start -n 3 --grace 100 -- "$job" "$forever" 2
  finish 3
  expect_lines 2 '^\[[01]\] rank 2 left the group'
  expect_lines 1 '^lockstep-run: rank 2 failed first: it exited with status 3$'
}

lets_ranks_stop_together() {
  for signal in INT TERM; do
    start -n 2 -- "$job" "$forever"
    eventually has_lines 2 'is process'
    kill -"$signal" "$launcher"
    finish 0
    expect_lines 2 "has the same weights after step $(sed -n 's/^\[0\].*after step //p' log)\$"
  done
  # The rank that has nothing to save exits at once, with an error status.
  start -n 2 --grace 0 -- sh -c \
    'trap "[ $RANK = 1 ] || { sleep 0.3; echo saved; }; exit 130" INT; echo ready; while :; do sleep 0.02; done'
  eventually has_lines 2 ready
  kill -INT "$launcher"
  finish 130
  expect_lines 1 '^saved$'
  expect_lines 1 '^lockstep-run: the ranks stopped on request$'
}

pauses_and_resumes() {
  start -n 2 -- sh -c 'echo "is process $$"; exec sleep 1000'
  eventually has_lines 2 'is process'
  kill -TSTP "$launcher"
  for pid in $(logged_pids) "$launcher"; do eventually is_in_state T "$pid"; done
  kill -CONT "$launcher"
  for pid in $(logged_pids); do eventually is_in_state S "$pid"; done
  kill -USR1 "$launcher"
  finish $((128 + $(kill -l USR1)))
}

kills_at_the_third_interrupt() {
  start -- sh -c "$stubborn"'; trap "echo caught" INT; echo ready; while :; do sleep 0.02; done'
  eventually has_lines 1 ready
  for count in 1 2; do
    kill -INT "$launcher"
    eventually has_lines "$count" caught
  done
  kill -INT "$launcher"
  finish 137
  expect_no_process_left
}

leaves_nothing_when_killed() {
  start -n 2 -- sh -c "$stubborn; wait"
  eventually has_lines 2 'is process'
  local children
  children=$(grep -ls "^PPid:.$launcher\$" /proc/[0-9]*/status | cut -d/ -f3 || true)
  kill -KILL "$launcher"
  finish 137
  # Not every init process clears away the dead.
  for pid in $(logged_pids) $children; do eventually is_in_state 'gone|Z' "$pid"; done
}

# Takes the number of runs.
names_a_rank_killed_at_random() {
  local round ranks victim
  for ((round = 0; round < ${1:-3}; ++round)); do
    ranks=$((2 + round % 3))
    victim=$((RANDOM % ranks))
    start -n "$ranks" --grace 100 -- "$job" "$forever"
    eventually has_lines "$ranks" 'is process'
    sleep "$(printf '0.%03d' $((RANDOM % 300)))"
    kill -KILL "$(sed -n "s/^\[$victim\] is process //p" log)"
    finish 137
    expect_lines $((ranks - 1)) "^\[[0-9]\] rank $victim died"
    expect_lines 1 "^lockstep-run: rank $victim failed first: it was killed by signal 9"
    expect_lines $((2 * ranks)) ''
    expect_no_process_left
    sed -n 's/.*(noticed during \([a-zA-Z_ -]*[a-z]\).*/\1/p' log >>moments
  done
  echo "In $round runs, every survivor named the killed rank. They noticed during:"
  sort moments | uniq -c
}

# Takes the numbers of ranks, and prints the counts of the busiest rank. Each step makes three agreements.
scales_to_hundreds_of_ranks() {
  local ranks depth messages bytes control descriptors first last
  ulimit -n 1024
  (($# > 0)) || set -- 4 16 64 256
  for ranks in "$@"; do
    start -n "$ranks" -- "$bin/lockstep_many_ranks" 20
    finish 0
    grep '^ranks' log
    read -r _ _ _ messages _ bytes _ control _ descriptors _ first _ last < <(grep '^ranks' log)
    for ((depth = 0; 1 << depth < ranks; ++depth)); do :; done
    ((messages <= 6 * depth)) || fail "a step takes $messages control messages"
    ((bytes <= 150 * messages)) || fail "the control messages have grown to $bytes bytes"
    ((control <= 2 * depth + 2 && descriptors <= 4 * depth + 4)) || fail "a rank has $descriptors descriptors"
    awk "BEGIN { exit !($last < $first / 2) }" || fail "the loss did not fall"
  done
}

names_one_of_hundreds_killed_at_random() {
  local ranks=${1:-256}
  local victim=$((RANDOM % ranks))
  ulimit -n 1024
  start -n "$ranks" --grace 100 -- "$bin/lockstep_many_ranks" "$forever" sharded
  eventually has_lines "$ranks" 'is process'
  sleep "$(printf '0.%03d' $((RANDOM % 1000)))"
  kill -KILL "$(sed -n "s/^\[$victim\] is process //p" log)"
  finish 137
  expect_lines $((ranks - 1)) "^\[[0-9]+\] rank $victim died"
  expect_lines 1 "^lockstep-run: rank $victim failed first: it was killed by signal 9"
  expect_no_process_left
}

runs_under_mpirun() {
  [[ $(mpirun --version 2>&1) == *'Open MPI'* ]] || skip "Open MPI's mpirun is not installed"
  add_host
  ip netns exec "${namespaces[0]}" \
    mpirun --allow-run-as-root --oversubscribe -n 3 "$job" 3 >log 2>&1 || fail "mpirun failed"
  expect_lines 3 'of 3 has the same weights after step 3'
}

runs_under_mpiexec() {
  command -v mpiexec.hydra >/dev/null || skip "MPICH's mpiexec is not installed"
  add_host
  ip netns exec "${namespaces[0]}" mpiexec.hydra -hosts 127.0.0.1 -n 3 "$job" 3 >log 2>&1 || fail "mpiexec failed"
  expect_lines 3 'of 3 has the same weights after step 3'
}

# Takes the path of torchrun. It needs Python, so CTest does not run it.
runs_under_torchrun() {
  add_host
  local torchrun=(ip netns exec "${namespaces[0]}" "$1")
  "${torchrun[@]}" --nproc-per-node 2 --master-addr 127.0.0.1 --no-python "$job" 3 >log 2>&1 ||
    fail "torchrun failed"
  expect_lines 2 'of 2 has the same weights after step 3'
  "${torchrun[@]}" --nproc-per-node 3 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
    --no-python "$job" 3 >log 2>&1 || fail "torchrun with the c10d backend failed"
  expect_lines 3 'of 3 has the same weights after step 3'

  local port jobs=()
  : >log
  for port in 29500 29501; do
    "${torchrun[@]}" --nproc-per-node 2 --master-addr 127.0.0.1 --master-port $port --no-python "$job" 300 >>log 2>&1 &
    jobs+=($!)
  done
  wait "${jobs[0]}" || fail "the job on the lower port failed"
  wait "${jobs[1]}" || fail "the job on the higher port failed"
  expect_lines 4 'of 2 has the same weights after step 300'
}

# on_host NUMBER STEPS: two of the job's four ranks.
on_host() {
  LOCKSTEP_TOKEN=secret exec ip netns exec "${namespaces[$1]}" \
    "$run" -n 2 --nnodes 2 --node-rank "$1" --master-addr 192.0.2.1 --grace 100 -- "$job" "$2" >>log 2>&1
}

runs_on_two_hosts() {
  local host second
  add_host
  add_host
  ip link add wire netns "${namespaces[0]}" type veth peer wire netns "${namespaces[1]}" ||
    skip "this system cannot join network namespaces"
  for host in 0 1; do
    ip -n "${namespaces[host]}" address add "192.0.2.$((host + 1))/24" dev wire
    ip -n "${namespaces[host]}" link set wire up
  done

  on_host 1 3 &
  second=$!
  on_host 0 3 &
  launcher=$!
  finish 0
  launcher=$second
  finish 0
  expect_lines 4 'of 4 has the same weights after step 3'

  : >log
  on_host 1 "$forever" &
  second=$!
  on_host 0 "$forever" &
  launcher=$!
  eventually has_lines 4 'is process'
  kill -KILL "$(sed -n 's/^\[3\] is process //p' log)"
  finish 1
  launcher=$second
  finish 137
  expect_lines 3 '^\[[012]\] rank 3 died'
  expect_lines 1 'failed first: it exited with status 1, after it lost rank 3$'
  expect_no_process_left
}

"${@:2}"
