# shellcheck shell=bash disable=SC2154 # scripts/gpu-check sets the variables
# The stages of scripts/gpu-check. Each prints its log and ends with a verdict. An exit status of zero is
# never enough for a pass: the log must also show that work was done.

readonly programs=(lockstep_tests kernel_bench workloads wgan_gp)

cmake_cache() {
  sed -n "s/^$1:[A-Z]*=//p" "$build_dir/CMakeCache.txt" 2>/dev/null || true
}

# configure SOURCE BUILD FLAG...: a folder keeps the generator that it has.
configure() {
  local generator=Ninja
  command -v ninja >/dev/null || generator='Unix Makefiles'
  CMAKE_GENERATOR=$generator run cmake -S "$1" -B "$2" -DCMAKE_BUILD_TYPE=Release "${@:3}"
}

# build_packed NAME FLAG...: builds a library of the pack into the build folder.
build_packed() {
  local folder=$build_dir/packed/$1
  configure "$pack/src/$1" "$folder" "-DCMAKE_INSTALL_PREFIX=$build_dir/packed" -DCMAKE_INSTALL_LIBDIR=lib \
    "${@:2}" && run cmake --build "$folder" --parallel "$jobs" --target install
}

stage_build() {
  local flags=() own_flags program problems=
  # No later stage may take a program of an earlier build for one of this build.
  rm -f "${programs[@]/#/$build_dir/bin/}"
  fingerprint >"$build_dir/fingerprint"

  if [[ -f $pack/origin ]]; then
    if ! build_packed googletest -DCMAKE_CXX_FLAGS_RELEASE=-O0 ||
      ! build_packed benchmark -DBENCHMARK_ENABLE_TESTING=OFF -DBENCHMARK_ENABLE_WERROR=OFF; then
      verdict failed "the pack's libraries: $failure"
      return
    fi
    flags+=("-DCMAKE_PREFIX_PATH=$pack/prefix;$build_dir/packed" -DZLIB_USE_STATIC_LIBS=ON
      "-DCMAKE_EXE_LINKER_FLAGS=${LDFLAGS:-} $(pack_linker_flags)")
  fi
  read -ra own_flags <<<"${LOCKSTEP_CMAKE_FLAGS:-}"
  if ! configure "$root" "$build_dir" -DLOCKSTEP_CUDA=ON -DLOCKSTEP_EMULATOR=OFF "${flags[@]}" "${own_flags[@]}"; then
    verdict failed "configuring: $failure"
    return
  fi

  # Together, to keep all cores busy, and on past an error, so that it costs only its own program's stages.
  local keep_going=(-k)
  [[ $(cmake_cache CMAKE_GENERATOR) != Ninja ]] || keep_going+=(0)
  run cmake --build "$build_dir" --parallel "$jobs" --target "${programs[@]}" -- "${keep_going[@]}" || true
  for program in "${programs[@]}"; do
    [[ -x $build_dir/bin/$program ]] || problems+="${problems:+, }$program"
  done
  if [[ -n $problems$failure ]]; then
    verdict failed "${failure:+$failure; }not built: ${problems:-none}"
  else
    verdict passed "${programs[*]}"
  fi
}

# can_run PROGRAM: if not, gives the verdict.
can_run() {
  if [[ -z $cards ]]; then
    verdict 'not run' 'there is no GPU'
  elif [[ ! -x $build_dir/bin/$1 ]]; then
    verdict 'not run' "$1 is not built; see the build stage"
  elif [[ $(cat "$build_dir/fingerprint" 2>/dev/null) != "$(fingerprint)" ]]; then
    verdict 'not run' 'the sources have changed since the build stage; run it again'
  else
    return 0
  fi
  return 1
}

# run_suites NAME SECONDS FILTER [WRAPPER...]: runs each suite of lockstep_tests in a process of its own, for
# SECONDS at most. Keeps the logs in NAME/, and sets `outcome` to a verdict and `tally` to its reason.
run_suites() {
  local at_a_time=$((jobs < 4 ? 1 : jobs > 16 ? 8 : jobs / 2))
  OMP_NUM_THREADS=2 run "$root/scripts/gpu/run-suites" "$out/$1" "$2" "$at_a_time" "$3" \
    "$build_dir/bin/lockstep_tests" "${@:4}" || true
  tally=$(sed -n 's/^summary: //p' "$output")
  case $exit_status in
    0) outcome=passed ;;
    77) outcome='not run' ;;
    *) outcome=failed ;;
  esac
  # When the stage's time ran out there is no summary.
  [[ -n $tally ]] || tally="$failure, after $(grep -c '^passed ' "$output") suites had passed and $(
    grep -cE '^(failed|hung) ' "$output") had not"
}

stage_tests() {
  can_run lockstep_tests || return 0
  run_suites tests 90 '-Nccl*'
  verdict "$outcome" "$tally"
}

stage_nccl() {
  can_run lockstep_tests || return 0
  local -x NCCL_DEBUG=${NCCL_DEBUG:-WARN}
  run_suites nccl 60 'Nccl*'
  if [[ $outcome != passed ]]; then
    verdict "$outcome" "$tally"
  elif grep -qE '^passed +NcclRanks: [1-9]' "$output"; then
    verdict passed 'with one rank, and with several cards'
  else
    try_two_ranks_on_one_card
  fi
}

# NCCL does not support this, so a refusal to start is no failure of ours. A wrong sum, a hang or a lack of
# memory is, and so is a start that fails after another has worked.
try_two_ranks_on_one_card() {
  local refusal log=$out/nccl-one-card/NcclRanks.log
  LOCKSTEP_TEST_SHARE_GPU=1 run_suites nccl-one-card 60 'NcclRanks.*'
  refusal=$(grep -m 1 -oE "NCCL's start on .*" "$log")
  if grep -qE '^\[       OK \]|out of memory' "$log" || [[ $tally == *hung* || $tally == *stopped* ]]; then refusal=; fi
  if [[ $outcome == passed ]]; then
    verdict passed 'with one rank, and with two on one card over loopback'
  elif [[ -n $refusal ]]; then
    verdict passed "with one rank only; NCCL refused two on one card: $refusal"
  else
    verdict failed "one rank passed, but not two on one card: $tally"
  fi
}

# sanitize TOOL [OPTION...]
sanitize() {
  can_run lockstep_tests || return 0
  local sanitizer
  sanitizer=$(PATH=$PATH:$(cmake_cache CUDAToolkit_BIN_DIR) command -v compute-sanitizer) || true
  if [[ -z $sanitizer ]]; then
    verdict 'not run' 'compute-sanitizer is neither on the PATH nor in the toolkit'
    return
  fi
  # The suites launch every kernel of ours, which the emulated suite checks. The tools know the bounds and the
  # history of a cudaMalloc block, so every tensor needs its own. Some tests make a CUDA call fail on purpose.
  LOCKSTEP_NO_MEMORY_CACHE=1 run_suites "$1" $(((limit + 1) / 2)) '-Nccl*' \
    "$sanitizer" --tool "$1" --error-exitcode 1 --report-api-errors no "${@:2}"
  # shellcheck disable=SC2143 # with -L, the status of grep does not say whether it listed a file
  if grep -rq 'Device not supported' "$out/$1"; then
    verdict 'not run' 'the tool does not support this device'
  elif [[ $outcome == passed && -n $(grep -rLE '(ERROR|RACECHECK) SUMMARY: 0 ' "$out/$1") ]]; then
    verdict failed 'a suite has no clean summary'
  else
    verdict "$outcome" "$tally"
  fi
}

# The tools report reads in cuBLAS's kernels that are not real. But initcheck must see what those kernels write.
readonly only_our_kernels=(--kernel-name kns=lockstep)
stage_memcheck() { sanitize memcheck "${only_our_kernels[@]}"; }
stage_initcheck() { sanitize initcheck; }
stage_synccheck() { sanitize synccheck "${only_our_kernels[@]}"; }
stage_racecheck() { sanitize racecheck "${only_our_kernels[@]}"; }

stage_microbenchmarks() {
  can_run kernel_bench || return 0
  if ! run "$build_dir/bin/kernel_bench" --device=cuda; then
    verdict failed "$failure"
  elif grep -q 'ERROR OCCURRED' "$output"; then
    verdict failed 'a benchmark reported an error'
  elif grep -qE '[0-9] (ns|us|ms|s)( |$)' "$output"; then
    verdict passed
  else
    verdict 'not run' 'kernel_bench timed nothing'
  fi
}

# Sets `pytorch` to its name and version, or fails if python3 has none that can use the GPU.
find_pytorch() {
  run python3 -c 'import sys, torch; print("PyTorch", torch.__version__); sys.exit(not torch.cuda.is_available())' &&
    pytorch=$(tail -n 1 "$output")
}

# compare ARGUMENT...: one round, since a GPU that is ours alone times steadily.
compare() {
  run python3 -u "$root/bench/compare.py" --device cuda --rounds 1 --programs "$build_dir/bin" "$@" || true
}

# judge_times HOW NAME...: passes if the last command printed a time for each.
judge_times() {
  local name untimed=
  for name in "${@:2}"; do
    grep -qE "^$name +(\{\"ms\": )?[0-9]" "$output" || untimed+=" $name"
  done
  if [[ -n $untimed$failure || $# == 1 ]]; then
    verdict failed "${failure:+$failure; }no time for${untimed:- anything}; $1"
  else
    verdict passed "$1"
  fi
}

stage_workloads() {
  can_run workloads || return 0
  local names
  mapfile -t names < <("$build_dir/bin/workloads" --list)
  if find_pytorch; then
    compare "${names[@]}"
    judge_times "beside eager $pytorch" "${names[@]}"
  else
    # shellcheck disable=SC2016 # the inner shell expands them
    run bash -c 'for name; do echo "$name $("$0" --name "$name" --device cuda)"; done' \
      "$build_dir/bin/workloads" "${names[@]}" || true
    judge_times 'Lockstep alone, because python3 has no PyTorch that can use the GPU' "${names[@]}"
  fi
}

stage_compiled() {
  can_run workloads || return 0
  local names
  if ! find_pytorch; then
    verdict 'not run' 'python3 has no PyTorch that can use the GPU'
    return
  fi
  mapfile -t names < <(cd "$root/bench" && python3 -c 'import compare; print(*compare.COMPILABLE, sep="\n")')
  # Compiling takes a minute or so for each. Side by side they fill PyTorch's cache, which the timed runs then
  # use. One that finds no memory here is compiled again there.
  # shellcheck disable=SC2016 # the inner shell expands them
  run bash -c 'for name; do python3 "$0" "$name" --device cuda --compile &>/dev/null & done; wait' \
    "$root/bench/pytorch_workloads.py" "${names[@]}" || true
  compare --compile "${names[@]}"
  judge_times "beside torch.compile of $pytorch" "${names[@]}"
}

stage_training() {
  can_run wgan_gp || return 0
  local images=$pack/data/t10k-images-idx3-ubyte.gz folder=$build_dir/training iterations=200
  [[ -f $images ]] || images=/usr/share/datasets/fashion-mnist/${images##*/}
  if [[ ! -f $images ]]; then
    verdict 'not run' 'there is no Fashion-MNIST test set; bring the folder that --pack makes'
    return
  fi
  rm -rf "$folder"
  mkdir -p "$folder"
  # wgan_gp asks for the training set's name.
  ln -s "$images" "$folder/train-images-idx3-ubyte.gz"
  if ! run "$build_dir/bin/wgan_gp" --device cuda --iterations "$iterations" --data "$folder" --out "$folder"; then
    verdict failed "$failure"
  elif [[ ! -s $folder/samples.png || ! -s $folder/metrics.jsonl ]]; then
    verdict failed 'wgan_gp did not write its outputs'
  elif grep -F '"values"' "$folder/metrics.jsonl" | tail -n 1 | grep -iE 'nan|inf'; then
    verdict failed 'the last metrics are not finite'
  elif cp "$folder/samples.png" "$out" &&
    ! run "$root/scripts/gpu/compare-losses" "$build_dir/bin/wgan_gp" 1 --data "$folder"; then
    verdict failed "it trained, but its first losses are not the CPU's: $failure"
  else
    verdict passed "$iterations iterations of wgan_gp, whose first losses are the CPU's; see samples.png"
  fi
}
