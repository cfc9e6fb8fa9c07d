#!/usr/bin/env bash
# Kills two_models with SIGKILL at random moments, resumes it each time, and demands the same
# final.safetensors and metrics.jsonl as from an unbroken run. On several ranks, a random one is killed.
# Usage: kill_and_resume.sh TWO_MODELS KILLS [RANKS [FLAG...]]
set -euo pipefail
# shellcheck source=tests/support/shell.sh
source "$(dirname "$0")/../support/shell.sh"

program=$(realpath "$1")
readonly kills=$2 ranks=${3:-1}
shift $(($# < 3 ? $# : 3))
command=("$program" --resume "$@")
((ranks == 1)) || command=("$(dirname "$program")/lockstep-run" -n "$ranks" -- "${command[@]}")

failure_log=$scratch/log
pid=
trap '[[ -z $pid ]] || { kill "$pid" && wait "$pid"; } || true; rm -rf "$scratch"' EXIT
readonly saves=$scratch/broken/checkpoints

latest() { cat "$saves/latest" 2>/dev/null || true; }

# Prints the processes that train, once all have started.
trainers() {
  ((ranks > 1)) || { echo "$pid" && return; }
  # The launcher has other children too.
  until (($(pgrep -cxP "$pid" two_models) == ranks)); do
    kill -0 "$pid" || fail "it ended by itself"
    sleep 0.01
  done
  pgrep -xP "$pid" two_models
}

in_mid_save=0
for ((kill = 1; kill <= kills; ++kill)); do
  before=$(latest)
  "${command[@]}" --steps 1000000000 --out "$scratch/broken" >"$scratch/log" 2>&1 &
  pid=$!
  victim=$(trainers | shuf -n 1)
  # Every fifth kill comes early, while it starts and loads. The others come after a new save.
  longest=500
  if ((kill % 5 != 0)); then
    longest=100
    while [[ $(latest) == "$before" ]]; do
      kill -0 "$pid" || fail "it ended by itself"
      sleep 0.01
    done
  fi
  sleep "$(printf '0.%03d' $((RANDOM % longest)))"
  kill -KILL "$victim" || fail "it ended by itself"
  wait "$pid" 2>/dev/null && fail "it survived"
  pid=
  if grep -q 'instead$' "$scratch/log"; then fail "an earlier kill damaged a save"; fi
  if compgen -G "$saves/.lockstep-*" >/dev/null; then ((++in_mid_save)); fi
done

steps=$(($(sed -nE 's/.*"steps": ([0-9]+).*/\1/p' "$saves/$(latest)/manifest.json") + 3))
for run in broken unbroken; do
  "${command[@]}" --steps "$steps" --out "$scratch/$run" >"$scratch/log" 2>&1 || fail "the $run run failed"
done
for file in final.safetensors metrics.jsonl; do
  cmp "$scratch"/{broken,unbroken}/$file || fail "$file differs"
done
echo "The same bytes after $steps steps and $kills kills, $in_mid_save of which left a save unfinished."
