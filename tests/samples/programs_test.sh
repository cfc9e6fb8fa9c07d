#!/usr/bin/env bash
# Usage: programs_test.sh PROGRAM CASE
set -euo pipefail
# shellcheck source=tests/support/shell.sh
source "$(dirname "$0")/../support/shell.sh"

program=$(realpath "$1")
launcher=$(dirname "$program")/lockstep-run
tests=$(realpath "$(dirname "$0")")
cd "$scratch"

readonly fashion=/usr/share/datasets/fashion-mnist
readonly number='-?[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?'

# expect_only_error TEXT ARGUMENT...: as expect_error, and it prints nothing else.
expect_only_error() {
  expect_error "$@"
  [[ ! -s stdout ]] || fail "'${*:2}' printed more than its error"
}

# write_images FILE COUNT SIDE: an IDX file of square images.
write_images() {
  mkdir -p "$(dirname "$1")"
  {
    printf '%b' "$(printf '\\x%02x' 0 0 8 3 0 0 0 "$2" 0 0 0 "$3" 0 0 0 "$3")"
    head -c $(($2 * $3 * $3)) /dev/zero | tr '\0' 'x'
  } >"$1"
}

# write_fashion FOLDER: the first 120 images and labels of each part of Fashion-MNIST.
write_fashion() {
  local part
  mkdir -p "$1"
  for part in train t10k; do
    {
      printf '\0\0\10\3\0\0\0\170\0\0\0\34\0\0\0\34'
      head -c $((16 + 120 * 784)) < <(zcat $fashion/$part-images-idx3-ubyte.gz) | tail -c +17
    } >"$1/$part-images-idx3-ubyte"
    {
      printf '\0\0\10\1\0\0\0\170'
      head -c $((8 + 120)) < <(zcat $fashion/$part-labels-idx1-ubyte.gz) | tail -c +9
    } >"$1/$part-labels-idx1-ubyte"
  done
}

# signal_once_started SIGNAL COMMAND...: once it has logged to out/, it gets the signal and exits with 130.
signal_once_started() {
  local signal=$1 pid status=0
  shift
  "$@" &
  pid=$!
  until [[ -s out/metrics.jsonl ]]; do
    kill -0 "$pid" || fail "it ended by itself"
    sleep 0.1
  done
  kill "-$signal" "$pid"
  wait "$pid" || status=$?
  ((status == 130)) || fail "it exited with $status"
}

expect_outputs() {
  local folder=$1 header_size
  # The PNG signature, and a header for 8 x 8 images of 28 pixels with borders of 2.
  [[ $(od -An -tx1 -N24 "$folder/samples.png" | tr -d ' \n') == 89504e470d0a1a0a0000000d49484452000000f2000000f2 ]] ||
    fail "samples.png is not a PNG of 242 x 242"
  header_size=$(od -An -tu8 -N8 "$folder/generator.safetensors")
  # The f32 values of each layer in turn, and two i64 batch counts.
  (($(stat -c %s "$folder/generator.safetensors") == 8 + header_size + 4 * (
    128 * 6272 + 6272 + 4 * 128 + 128 * 64 * 16 + 64 + 4 * 64 + 64 * 16 + 1) + 2 * 8)) ||
    fail "generator.safetensors has the wrong size"
  for name in {fc,bn1,up1,bn2,up2}.{weight,bias} bn{1,2}.{running_mean,running_var,num_batches_tracked}; do
    grep -qaF "\"$name\"" "$folder/generator.safetensors" || fail "generator.safetensors lacks $name"
  done
  local line="^\{\"step\":[0-9]+,\"values\":\{\"critic_loss\":$number,\"generator_loss\":$number"
  line+=",\"loss_scale\":$number,\"penalty\":$number,\"skips\":$number\}\}$"
  [[ -s $folder/metrics.jsonl ]] || fail "metrics.jsonl is empty"
  if grep -vF '"image":{"samples"' "$folder/metrics.jsonl" | grep -Ev "$line"; then
    fail "metrics.jsonl has a bad line"
  fi
  grep -qa PNG "$folder"/tensorboard/*tfevents* || fail "TensorBoard got no image"
}

trains_and_writes_its_outputs() {
  "$program" --iterations 2 2>&1 | tee log
  expect_outputs runs/wgan_gp
  [[ $(grep -c values runs/wgan_gp/metrics.jsonl) == 2 ]] || fail "expected two lines of metrics"
  grep -Eq '^2/2, .*(it/s|s/it).* D=.* G=.* scale=[0-9]+ skips=[0-9]+$' log || fail "no progress line"
  if grep -q $'[\r\033]' log; then fail "terminal codes went into a pipe"; fi
}

repeats_a_seed_in_fp16() {
  write_images few/train-images.idx3-ubyte 3 28
  for run in first:7 again:7 other:8; do
    "$program" --device cpu --precision fp16 --iterations 1 --data few --out "${run%:*}" --seed "${run#*:}"
  done
  expect_outputs first
  grep -Eq '"loss_scale":[0-9]{4,5}[.,]' first/metrics.jsonl || fail "the loss is not scaled"
  diff -r -x tensorboard -x checkpoints first again || fail "one seed gave two results"
  if cmp -s first/generator.safetensors other/generator.safetensors; then fail "the seed is ignored"; fi
}

saves_when_interrupted() {
  write_images few/train-images-idx3-ubyte 3 28
  signal_once_started INT "$program" --iterations 1000000 --data few --out out
  expect_outputs out
  [[ -s out/checkpoints/latest ]] || fail "there is no checkpoint"
}

resumes_on_two_ranks() {
  write_images few/train-images-idx3-ubyte 3 28
  local run=("$launcher" -n 2 -- "$program" --device=cpu --data=few --save_every=1 --resume)
  "${run[@]}" --iterations 2 --out unbroken
  "${run[@]}" --iterations 1 --out resumed
  "${run[@]}" --iterations 2 --out resumed
  expect_outputs resumed
  diff -r -x tensorboard -x checkpoints unbroken resumed || fail "resuming changed the result"
}

names_missing_data() {
  expect_only_error nowhere/train-images-idx3-ubyte --device cpu --data nowhere
  [[ ! -e runs ]] || fail "a run that never started left a folder"
}

names_truncated_data() {
  mkdir zipped
  head -c 100000 $fashion/train-images-idx3-ubyte.gz >zipped/train-images-idx3-ubyte.gz
  expect_only_error "zipped/train-images-idx3-ubyte.gz': it is truncated" --device cpu --data zipped
  write_images plain/train-images-idx3-ubyte 3 28
  truncate -s -1 plain/train-images-idx3-ubyte
  expect_only_error "plain/train-images-idx3-ubyte': it is truncated" --device cpu --data plain
}

names_wrong_data() {
  mkdir labels text
  cp $fashion/train-labels-idx1-ubyte.gz labels/train-images-idx3-ubyte.gz
  expect_only_error "labels/train-images-idx3-ubyte.gz' holds u8 [60000]" --device cpu --data labels
  write_images large/train-images-idx3-ubyte 2 32
  expect_only_error "large/train-images-idx3-ubyte' holds u8 [2, 32, 32]" --device cpu --data large
  write_images none/train-images-idx3-ubyte 0 28
  expect_only_error "none/train-images-idx3-ubyte' holds u8 [0, 28, 28]" --device cpu --data none
  echo '<html>Not found</html>' >text/train-images-idx3-ubyte
  expect_only_error "text/train-images-idx3-ubyte': it is not an IDX file" --device cpu --data text
}

refuses_bad_flags() {
  expect_only_error --epochs --epochs 3
  expect_only_error --iterations --iterations 0
  expect_only_error --iterations --iterations many
  expect_only_error --seed --seed 99999999999999999999
  expect_only_error fp8 --precision fp8
  expect_only_error tpu --device tpu
}

refuses_cuda_without_a_gpu() {
  CUDA_VISIBLE_DEVICES=-1 expect_only_error 'cannot use cuda' --device cuda
}

refuses_an_unwritable_folder() {
  write_images few/train-images-idx3-ubyte 3 28
  touch file
  expect_only_error file/out --device cpu --data few --out file/out
  mkdir -p out/samples.png
  expect_only_error out/samples.png --device cpu --data few --out out
}

prints_help() {
  "$program" --help >stdout
  for flag in iterations resume precision device seed data out; do
    grep -q -- "--$flag" stdout || fail "--help does not mention --$flag"
  done
}

survives_kills() {
  write_fashion few
  "$tests/kill_and_resume.sh" "$program" 5 1 --data few --batch-size 16 --accumulation 3 --precision fp16
  "$tests/kill_and_resume.sh" "$program" 2 2 --data few --batch-size 17 --device cpu --shared-optimizer
  "$tests/kill_and_resume.sh" "$program" 2 3 --data few --batch-size 17 --device cpu --shard-optimizer
}

stops_all_ranks_on_sigterm() {
  write_fashion few
  local run=("$launcher" -n 2 -- "$program" --device cpu --data few) steps
  signal_once_started TERM "${run[@]}" --steps 1000000000 --out out >stdout
  steps=$(sed -nE 's/.*Stopped after step ([0-9]+);.*/\1/p' stdout)
  grep -q "\"steps\": $steps," "out/checkpoints/$(<out/checkpoints/latest)/manifest.json" ||
    fail "step '$steps' was not saved"
  [[ ! -e out/final.safetensors ]] || fail "an unfinished run wrote final.safetensors"
}

shares_an_optimizer_with_the_same_result() {
  write_fashion few
  "$program" --data few --steps 3 --out two
  "$program" --data few --steps 3 --out one --shared_optimizer=true
  cmp {one,two}/final.safetensors || fail "the results differ"
  expect_only_error "head_optimizer" --device cpu --data few --out one --resume
  expect_only_error "already at step 3" --device cpu --data few --out two --resume --steps 2
}

keeps_an_earlier_run() {
  write_fashion few
  "$program" --data few --steps 3 --out out
  cp -r out first
  "$program" --data few --steps 2 --out out 2>log
  grep -q "moved the saves .*previous-1" log || fail "it did not say where the saves went"
  diff -r first/checkpoints out/checkpoints/previous-1 || fail "the first run's saves are not whole"
  cmp first/final.safetensors out/previous-1/final.safetensors || fail "the first run's weights are gone"
}

writes_valid_files_with_its_streams_closed() {
  write_fashion few
  "$program" --data few --steps 3 --out open
  "$program" --data few --steps 3 --out closed <&- >&- 2>&-
  cmp {open,closed}/metrics.jsonl || fail "what was printed went into the log"
}

names_wrong_labels() {
  write_fashion few
  cp $fashion/t10k-labels-idx1-ubyte.gz few/train-labels-idx1-ubyte
  expect_only_error "few/train-labels-idx1-ubyte' holds u8 [10000]; expected 120" --device cpu --data few
}

cuts_equal_rates_wherever_it_validates() {
  write_fashion few
  local where
  for where in rank0 all; do
    "$launcher" -n 2 -- "$program" --device cpu --data few --epochs 12 --validate-on $where --out $where |
      tee $where.log
  done
  cmp rank0.log all.log || fail "the two ways of validating disagree"
  (($(grep -Ec "by rank ([^ ]+) \1$" all.log) == 12)) || fail "the rates are not equal in every epoch"
  # Ten validation images allow at most ten improvements on the first epoch.
  grep -q 'by rank 0.0004 ' all.log || fail "the rate was never cut"
  expect_only_error --validate-on --validate-on nobody
}

prints_json() {
  "$program" --name mlp_step | tee stdout
  grep -Eqx "\{\"ms\": $number, \"mib\": $number, \"resident_mib\": $number\}" stdout || fail "that is not the JSON expected"
}

refuses_an_unknown_name() {
  expect_only_error resnet --name resnet
}

"$2"
