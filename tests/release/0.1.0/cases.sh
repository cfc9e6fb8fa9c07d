# shellcheck shell=bash
# The tests of this release, and how its stored files were written. Each starts in an empty folder.
# shellcheck disable=SC2154  # ../common.sh sets bin, release, stored and tiny_t5.

program() { "$bin/release-$release-$1" "${@:2}"; }
on_two_ranks() { "$bin/lockstep-run" -n 2 -- "$@"; }

# expect_count COUNT PATTERN FILE: that many lines match.
expect_count() {
  [[ $(grep -cE -- "$2" "$3") == "$1" ]] || fail "$3 does not have $1 lines with '$2': $(cat "$3")"
}

expect_help_and_version() {
  local flag
  for flag in -h --help; do
    "$@" "$flag" >help
    grep -qe --help help || fail "'$* $flag' lists no flags"
  done
  "$@" --version >version
  grep -qE '[0-9]+\.[0-9]+\.[0-9]+' version || fail "'$* --version' prints no version"
}

# Twelve images of 28 x 28 with their labels, for training and for testing.
write_images() {
  local part
  mkdir images
  for part in train t10k; do
    {
      printf '\0\0\10\3\0\0\0\14\0\0\0\34\0\0\0\34'
      head -c $((12 * 784)) < <(seq 10000)
    } >"images/$part-images-idx3-ubyte"
    printf '\0\0\10\1\0\0\0\14\0\1\2\3\4\5\6\7\10\11\0\1' >"images/$part-labels-idx1-ubyte"
  done
}

write_pairs() { printf 'de,en\nKatze,cat\nHund,dog\nder Hund,the dog\ndie Katze,the cat\n' >pairs.csv; }

# sample_sweep MODEL FLAG...
sample_sweep() {
  cat >sweep.yaml <<'END'
method: grid
metric: {name: loss, goal: minimize}
parameters:
  lr: {value: 0.01}
  optimizer: {values: [adamw, adafactor]}
  precision: {values: [fp32, bf16]}
  steps: {value: 1}
END
  "$bin/sweep" --config sweep.yaml --data pairs.csv --source-column en --target-column de --freeze-encoder \
    --batch-size 2 --device cpu --seed 3 --model "$@"
}

# Fills ./stored. Only seal.sh calls it.
write_stored() {
  program stored write run stored/one_rank
  on_two_ranks "$bin/release-$release-stored" write run stored/two_ranks
  program stored write sweep stored/sweep
  program stored write state_dicts stored/state_dicts
  write_pairs
  "$bin/encoder_decoder" train --device cpu --model "$tiny_t5" --data pairs.csv --source-column en \
    --target-column de --steps 1 --out stored/t5
  rm -r stored/t5/{checkpoints,logs}
  sample_sweep stored/t5 --out stored/sample_sweep --count 1
}

test_tensors_program() { program tensors; }

test_training_program() {
  program training >out
  expect_count 1 '^ranks: 1$' out
}

test_training_program_on_two_ranks() {
  on_two_ranks "$bin/release-$release-training" >out
  expect_count 1 '^ranks: 2$' out
}

test_resumes_checkpoint_and_logs() {
  cp -r "$stored/one_rank" run
  program stored open run run
}

test_resumes_checkpoint_and_logs_on_two_ranks() {
  cp -r "$stored/two_ranks" run
  on_two_ranks "$bin/release-$release-stored" open run run
}

test_continues_sweep() {
  cp -r "$stored/sweep" sweep
  program stored open sweep sweep
}

test_loads_state_dicts() { program stored open state_dicts "$stored/state_dicts"; }

test_lockstep_run_flags() {
  expect_help_and_version "$bin/lockstep-run"
  # The ranks only print, so nothing listens on the port.
  "$bin/lockstep-run" --nproc-per-node 2 --nnodes 1 --node-rank 0 --master-addr 127.0.0.1 --master-port 29517 \
    --grace 0.5 -- printenv RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR MASTER_PORT >out
  printf '%s\n' 0 0 1 1 2 2 127.0.0.1{,} 29517{,} | sort | diff - <(sort out) || fail "the ranks got other variables"
}

test_wgan_gp_flags() {
  expect_help_and_version "$bin/wgan_gp"
  write_images
  local run=("$bin/wgan_gp" --iterations 1 --save-every 1 --resume --precision fp32 --device cpu --seed 3
    --data images --out out)
  "${run[@]}"
  [[ -s out/samples.png && -s out/generator.safetensors ]] || fail "an output is missing"
  mv out/generator.safetensors first.safetensors
  "${run[@]}"
  cmp first.safetensors out/generator.safetensors
  [[ ! -e out/previous-1 ]] || fail "the second run started afresh"
  expect_count 1 critic_loss out/metrics.jsonl
}

test_two_models_flags() {
  expect_help_and_version "$bin/two_models"
  write_images
  local run=("$bin/two_models" --accumulation 2 --batch-size 2 --shared-optimizer --precision fp16 --device=cpu
    --seed 3 --data images)
  "${run[@]}" --out unbroken --steps 2
  "${run[@]}" --out out --steps 1
  "${run[@]}" --out out --steps 2 --resume
  cmp unbroken/final.safetensors out/final.safetensors
  [[ ! -e out/previous-1 ]] || fail "the second run started afresh"
  expect_count 2 '"loss"' out/metrics.jsonl
}

test_plateau_flags() {
  expect_help_and_version "$bin/plateau"
  write_images
  local run=("$bin/plateau" --batch-size 6 --precision bf16 --device cpu --seed 3 --data images --out out)
  on_two_ranks "${run[@]}" --epochs 1 --validate-on rank0
  "${run[@]}" --epochs 2 --validate-on all --resume >printed
  expect_count 1 '^epoch' printed
  expect_count 2 validation_accuracy out/metrics.jsonl
}

test_sweep_flags_continue_its_folder() {
  expect_help_and_version "$bin/sweep"
  write_pairs
  cp -r "$stored/sample_sweep" out
  sample_sweep "$stored/t5" --out out --count 3
  head -n 1 out/trials.jsonl | cmp - "$stored/sample_sweep/trials.jsonl"
  diff -r "$stored/sample_sweep/trial-0000" out/trial-0000
  expect_count 3 '"status":"finished"' out/trials.jsonl
  [[ $(grep -oE '"config":\{[^}]*\}' out/trials.jsonl | sort -u | wc -l) == 3 ]] || fail "a trial was repeated"
}

test_encoder_decoder_flags() {
  local t5=$bin/encoder_decoder command before after
  expect_help_and_version "$t5"
  for command in train score generate tokenize; do expect_help_and_version "$t5" "$command"; done
  write_pairs
  local model=(--precision fp32 --device cpu --max-source-tokens 16)
  local pairs=(--data pairs.csv --source-column en --target-column de --max-target-tokens 16)
  local train=("$t5" train --model "$stored/t5" "${model[@]}" "${pairs[@]}" --freeze-encoder --batch-size 2
    --accumulation 2 --lr 0.01 --warmup-steps 2 --max-grad-norm 0.5 --checkpoint-activations --held-out 1
    --eval-every 2 --save-every 2 --seed 3)
  "${train[@]}" --optimizer adamw --out unbroken --steps 4
  "${train[@]}" --optimizer adamw --out out --steps 2
  "${train[@]}" --optimizer adamw --out out --steps 4 --resume
  cmp unbroken/model.safetensors out/model.safetensors
  [[ ! -e out/logs/previous-1 ]] || fail "the second run started afresh"
  "${train[@]}" --optimizer adafactor --out other --steps 4
  if cmp -s other/model.safetensors out/model.safetensors; then fail "--optimizer is ignored"; fi

  before=$("$t5" score --model "$stored/t5" "${model[@]}" "${pairs[@]}" --batch-size 2 | tail -n 1)
  after=$("$t5" score --model out "${model[@]}" "${pairs[@]}" --batch-size 2 | tail -n 1)
  awk "BEGIN { exit !($after < $before) }" || fail "training took the loss from $before to $after"

  printf 'cat\ndog\n' >lines
  "$t5" generate --model out "${model[@]}" --max-new-tokens 3 --batch-size 2 --keep-special-tokens <lines >answers
  expect_count 2 '^' answers
  # Each line's ids end with that of </s>, which is 1.
  "$t5" tokenize --model out <lines >ids
  expect_count 2 '^([0-9]+ )+1$' ids
}
