#!/usr/bin/env bash
# Runs scripts/gpu-check on a made-up host, whose tools and programs are the small scripts below.
# Usage: gpu_check_test.sh CASE
set -euo pipefail
# shellcheck source=tests/support/shell.sh
source "$(dirname "$0")/../support/shell.sh"

repository=$(realpath "$(dirname "$0")/../..")
export LOCKSTEP_BUILD_DIR=$scratch/build CMAKE_BUILD_PARALLEL_LEVEL=8 PATH=$scratch/tools:$PATH FAULTS=
export PROGRAMS=$scratch/programs
readonly report=$scratch/build/report/report.txt

# mock PATH: its text comes from standard input.
mock() {
  mkdir -p "$(dirname "$scratch/$1")"
  { echo '#!/usr/bin/env bash' && cat; } >"$scratch/$1"
  chmod +x "$scratch/$1"
}

mock tools/nvidia-smi <<<'echo "580.1, Made-up GPU, 1 MiB"'
mock tools/python3 <<<'exit 1'
mock tools/cmake <<'EOF'
[[ $1 != --build ]] || { mkdir -p "$2/bin" && cp "$PROGRAMS"/* "$2/bin"; }
EOF
mock tools/compute-sanitizer <<'EOF'
options=$*
while [[ $1 != /* ]]; do shift; done
"$@" || exit
[[ $FAULTS == mute ]] || echo "========= ERROR SUMMARY: 0 errors, with $options"
EOF
mock programs/kernel_bench <<<'echo "copy 3 us"'
mock programs/workloads <<'EOF'
if [[ $1 == --list ]]; then printf '%s\n' small large; else echo '{"ms": 2.5}'; fi
[[ $2 != large ]] || echo 'lockstep: fallback: cuDNN has no sound engine' >&2
EOF
mock programs/wgan_gp <<'EOF'
while [[ $1 != --out ]]; do shift; done
mkdir -p "$2"
echo picture >"$2/samples.png"
echo '{"values":{"critic_loss":-1.5,"generator_loss":2.5,"penalty":0.5}}' >"$2/metrics.jsonl"
EOF
mock programs/lockstep_tests <<'EOF'
passed() { printf '[  PASSED  ] %s tests.\n' "$1"; }
case "$FAULTS ${LOCKSTEP_TEST_SHARE_GPU:+shared} $*" in
  *list_tests*=-Nccl*) printf '%s.\n  ATest\n' Softmax Adam Matmul CudaCalls ;;
  *list_tests*=NcclRanks*) printf 'NcclRanks.\n  ATest\n' ;;
  *list_tests*) printf '%s.\n  ATest\n' NcclAlone NcclRanks ;;
  *crash*=Softmax*) echo 'an illegal memory access was encountered' && kill -SEGV $$ ;;
  *hang*=Adam*) echo '[ RUN      ] Adam.Hangs' && exec sleep 100 ;;
  *sometimes*shared*) printf '%s\n' '[       OK ] NcclRanks.ATest' "NCCL's start on cuda:0 failed" && exit 1 ;;
  *refuse*shared*) echo "NCCL's start on cuda:0 failed on rank 0 (NCCL: Duplicate GPU)" && exit 1 ;;
  *wrong*shared*) echo 'nccl_test.cc:1: Failure' && exit 1 ;;
  *shared*) passed 3 ;;
  *=NcclRanks*) passed 0 && echo '[  SKIPPED ] 3 tests, listed below:' ;;
  *) passed 2 ;;
esac
EOF

# check STATUS ARGUMENT...
check() {
  local status=0
  "$repository/scripts/gpu-check" "${@:2}" || status=$?
  cat "$report"
  ((status == $1)) || fail "it exited with $status"
}

reports() {
  local pattern
  for pattern; do grep -qE -- "$pattern" "$report" || fail "the report lacks '$pattern'"; done
}

passes_on_a_sound_host() {
  check 0 build training tests nccl workloads microbenchmarks
  reports '^card +Made-up GPU' '^training +passed' '^tests +passed .* 4 of 4 suites passed, with 8 tests' \
    '^nccl +passed .* two on one card' '^workloads +passed' '^memcheck +not run .* not asked for' \
    '1 workloads: cuDNN has no sound engine'
}

keeps_going_past_a_crash_and_a_hang() {
  FAULTS='crash hang' "$repository/scripts/gpu/run-suites" "$scratch/logs" 2 1 '-Nccl*' "$PROGRAMS/lockstep_tests" \
    >"$scratch/log" && fail 'it passed'
  diff - <(grep -v '^ ' "$scratch/log") <<'EOF'
passed CudaCalls: 2 tests, 0 skipped
failed Softmax: exited with 139
hung   Adam: stopped after 2 s in Adam.Hangs
passed Matmul: 2 tests, 0 skipped
summary: 2 of 4 suites passed, with 4 tests and 0 skipped, Softmax failed, Adam hung
EOF
  FAULTS=crash check 1 build tests workloads
  reports '^tests +failed .* 3 of 4 suites passed.*Softmax failed' 'illegal memory access' '^workloads +passed'
}

says_when_nccl_refuses_one_card() {
  FAULTS=refuse check 0 build nccl
  reports '^nccl +passed .* with one rank only; NCCL refused .*Duplicate GPU'
  for fault in wrong sometimes; do
    FAULTS=$fault check 1 nccl
    reports '^nccl +failed .* not two on one card'
  done
}

keeps_its_budget() {
  FAULTS=hang check 1 --budget 30
  reports '^training +passed' '^tests +failed .* 11 s were over, after 3 suites had passed' '^workloads +passed' \
    '^microbenchmarks +not run .* not asked for'
  FAULTS=hang check 1 --budget 1 tests workloads
  reports '^workloads +not run .* the budget of 1 s was spent'
}

sanitizes_every_suite() {
  check 0 build sanitizer
  reports '^'{mem,init,sync,race}'check +passed .* 4 of 4 suites'
  grep -q 'kns=lockstep' "$scratch/build/report/memcheck/Softmax.log" || fail "memcheck saw others' kernels"
  if grep 'kns=' "$scratch/build/report/initcheck/Softmax.log"; then fail "initcheck missed cuBLAS's writes"; fi
  FAULTS=mute check 1 memcheck
  reports '^memcheck +failed .* no clean summary'
}

"$1"
