#!/usr/bin/env bash
# Usage: sweep_test.sh PROGRAM CASE
set -euo pipefail
# shellcheck source=tests/support/shell.sh
source "$(dirname "$0")/../support/shell.sh"

program=$(realpath "$1")
example=$(realpath "$(dirname "$0")/../../samples/sweep/example.yaml")
cd "$scratch"

printf 'Thank you\tDanke\n' >one.tsv

expect_failure_on_cpu() { expect_failure "$1" --device=cpu "${@:2}"; }

records() { sed -E 's/"seconds":[^,]*,//' "$1/trials.jsonl"; }

resumes_after_sigkill() {
  sed 's/value: 30/value: 1/' "$example" >sweep.yaml
  local flags=(--device=cpu --config sweep.yaml --data one.tsv) pid line
  "$program" "${flags[@]}" --out whole --count 7 | tee whole.log
  mkfifo lines
  "$program" "${flags[@]}" --out broken --count 7 >lines &
  pid=$!
  while read -r line; do
    if [[ $line == 'trial 1:'* ]]; then kill -KILL "$pid" || true; fi
  done <lines
  wait "$pid" || true
  printf '{"trial":' >>broken/trials.jsonl
  "$program" "${flags[@]}" --out broken --count=7 | tee broken.log
  grep -q '^resuming' broken.log || fail "it did not resume"
  [[ $(records whole | grep -c '"status":"finished"') == 7 ]] || fail "expected seven finished trials"
  diff <(records whole) <(records broken) || fail "the resumed sweep differs"
  diff <(tail -8 whole.log) <(tail -8 broken.log) || fail "the tables differ"
  tail -7 whole.log | sort -c -g -k3,3 || fail "the table is not ranked by loss"
}

runs_on_two_ranks() {
  echo '{"method": "grid", "parameters": {"steps": {"value": 2}, "optimizer": {"values": ["lion", "adafactor"]}}}' >sweep.json
  "$(dirname "$program")/lockstep-run" -n 2 -- "$program" --device=cpu --config sweep.json --out out | tee log
  [[ $(grep -c 'rank  *trial  *loss' log) == 1 ]] || fail "expected one table"
  head -1 out/trials.jsonl | grep -q "\"status\":\"failed\".*'lion'" || fail "trial 0 did not fail"
  tail -1 out/trials.jsonl | grep -q '"trial":1,"status":"finished"' || fail "trial 1 did not finish"
  grep -q held_out_loss out/trial-0001/metrics.jsonl || fail "trial 1 logged nothing"
  compgen -G 'out/trial-0001/events.out.tfevents.*' || fail "trial 1 has no TensorBoard file"
}

continues_a_sweep_whose_ids_came_from_sentencepiece() {
  echo '{method: grid, parameters: {steps: {values: [1, 2]}}}' >sweep.yaml
  local flags=(--config sweep.yaml --model "${example%/samples/*}/tests/reference/t5/relu" --out out)
  "$program" --device=cpu "${flags[@]}" --data one.tsv --count 1
  expect_failure_on_cpu 'checksum of the data' "${flags[@]}"
  sed -i -E "s/data's ids\": \"[0-9]+/data\": \"1/" out/sweep-info.json
  "$program" --device=cpu "${flags[@]}" --data one.tsv 2>stderr
  grep -qF 'Release 0.1.0' stderr || fail "it did not say that the ids differ"
  [[ $(records out | grep -c '"status":"finished"') == 2 ]] || fail "expected two finished trials"
}

refuses_bad_input() {
  expect_failure_on_cpu '--config' --out out
  sed 's/  lr:/  learning_rate:/' "$example" >unknown.yaml
  expect_failure_on_cpu "'learning_rate' is not known; trials take lr, precision, optimizer, steps" --config unknown.yaml --out out
  expect_failure_on_cpu absent --config "$example" --out out --model absent
  expect_failure_on_cpu absent.tsv --config "$example" --out out --data absent.tsv
  [[ ! -e out ]] || fail "a refused sweep wrote something"
  echo '{method: grid, parameters: {precision: {value: fp64}}}' >bad.yaml
  expect_failure_on_cpu 'every trial failed' --config bad.yaml --out out --data one.tsv
  expect_failure_on_cpu 'checksum of the data' --config bad.yaml --out out
}

"$2"
