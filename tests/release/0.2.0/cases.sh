# shellcheck shell=bash
# The tests of this release, and how its stored files were written. Each starts in an empty folder.
# shellcheck disable=SC2154  # ../common.sh sets bin, release, releases and stored.

unset "${!WANDB_@}"
program=$bin/release-$release
lm=$bin/language_model
on_two_ranks() { "$bin/lockstep-run" -n 2 -- "$@"; }
expect_near() { holds "($1 - ($2)) ^ 2 < 1e-6"; }

# expect_count COUNT PATTERN FILE: that many lines match.
expect_count() {
  [[ $(grep -cE -- "$2" "$3") == "$1" ]] || fail "$3 does not have $1 lines with '$2': $(cat "$3")"
}

# expect_wandb COMMAND...: with --wandb it starts python3, which here only leaves a mark and fails.
expect_wandb() {
  mkdir -p stub
  printf '#!/bin/sh\n: >"%s/started"\nexit 1\n' "$PWD" >stub/python3
  chmod +x stub/python3
  if PATH=$PWD/stub "$@" --out logged --wandb project; then fail "'$*' went on without W&B"; fi
  rm started || fail "'$*' did not take --wandb"
}

write_inputs() {
  cp -r "$releases/0.1.0/stored/t5" .
  printf '{"body": "%s"}\n' 'the cat sat on the mat' 'the dog ran to the cat' >texts.jsonl
  printf 'en,de\ncat,Katze\ndog,Hund\nthe dog,der Hund\nthe cat,die Katze\n' >pairs.csv
  printf '%s\n' 'method: grid' 'metric: {name: loss}' 'early_terminate: {type: hyperband, min_iter: 1}' \
    'parameters: {lr: {values: [0.01, 0.02]}, steps: {value: 2}}' >sweep.yaml
}
texts=(--data texts.jsonl --text-column body --context 8 --batch-size 2 --precision fp32 --device cpu)
run=(--accumulation 2 --optimizer adamw --shard-optimizer --lr 0.01 --warmup-steps 1 --max-grad-norm 0.5
  --held-out 1 --eval-every 2 --save-every 2 --seed 3 --resume)
lora=("$lm" train --model gpt2 "${texts[@]}" "${run[@]}" --lora-rank 2 --lora-alpha 8 --lora-dropout 0.1
  --lora-targets 'c_attn,c_fc' --checkpoint-activations)
sweep=("$bin/sweep" --model t5 --data pairs.csv --batch-size 2 --device cpu --eval-every 1 --shard-optimizer)
score() { "$lm" score "${texts[@]}" --model "$@" | tail -n 1; }

# Fills ./stored. Only seal.sh calls it.
write_stored() {
  on_two_ranks "$program-stored" write stored/run
  "$program-pretrained" write stored/hub
  write_inputs
  on_two_ranks "${sweep[@]}" --config sweep.yaml --out stored/sample_sweep --count 1
  cp -r "$releases/../reference/hub/gpt2" tiny
  cp stored/hub/tokenizer* tiny
  "$lm" train --model tiny "${texts[@]}" --steps 1 --out gpt2
  rm -r gpt2/{checkpoints,logs}
  on_two_ranks "${lora[@]}" --out stored/adapters --steps 2
  sed -i "s|$(realpath gpt2)|gpt2|" stored/adapters/adapter_config.json
  mv gpt2 stored
}

test_additions_program() {
  printf 'wandb_version: 1\nsizes: {value: [1, 2]}\nmap: {value: {"on": [true]}}\n' >trial.yaml
  WANDB_SWEEP_PARAM_PATH=trial.yaml on_two_ranks "$program-additions"
}

test_opens_hub_folders() { "$program-pretrained" open "$stored/hub"; }

test_resumes_sharded_run_and_sweep() {
  local ranks log
  for ranks in 2 1; do
    cp -r "$stored/run" "run$ranks"
    "$bin/lockstep-run" -n "$ranks" -- "$program-stored" open "run$ranks"
    expect_count 6 '"loss"' "run$ranks/metrics.jsonl"
    for log in "$stored"/run/{metrics.jsonl,events.*}; do
      cmp -n "$(wc -c <"$log")" "$log" "run$ranks/${log##*/}"
      if cmp -s "$log" "run$ranks/${log##*/}"; then fail "${log##*/} did not grow"; fi
    done
  done
}

test_language_model_flags_resume_its_adapters() {
  write_inputs
  cp -r "$stored"/{gpt2,adapters} .
  on_two_ranks "${lora[@]}" --out adapters --steps 4
  on_two_ranks "${lora[@]}" --out unbroken --steps 4
  [[ ! -e adapters/logs/previous-1 ]] || fail "it started afresh"
  expect_wandb "${lora[@]}" --steps 1
  "$lm" merge --model adapters --base gpt2 --out merged
  expect_near "$(score merged)" "$(score unbroken)"
  holds "$(score merged) < $(score "$stored/adapters" --base gpt2) && $(score "$stored/adapters") < $(score gpt2)"

  [[ $("$lm" tokenize --model adapters --base gpt2 <<<ab) == '97 98' ]] || fail "the ids are not the bytes"
  local generate=("$lm" generate --model adapters --base gpt2 --precision fp32 --device cpu --max-new-tokens 3)
  printf 'the\na cat\n' | "${generate[@]}" --batch-size 2 --keep-special-tokens >answers
  expect_count 2 '^' answers
  "${generate[@]}" --prompt the >greedy
  "${generate[@]}" --prompt the --temperature 2 --top-k 1 --top-p 0.9 --seed 3 | cmp - greedy
}

test_sweep_flags_continue_its_folder() {
  write_inputs
  cp -r "$stored/sample_sweep" out
  on_two_ranks "${sweep[@]}" --config sweep.yaml --out out
  head -n 1 out/trials.jsonl | cmp - "$stored/sample_sweep/trials.jsonl"
  expect_count 2 '"status":"(finished|stopped)"' out/trials.jsonl
  expect_wandb "${sweep[@]}" --config sweep.yaml
}

# It takes --shard-optimizer on two ranks, and --wandb.
expect_new_flags() {
  on_two_ranks "$@" --device cpu --shard-optimizer --out "out-${1##*/}"
  expect_wandb "$@" --device cpu
}

test_new_flags_of_older_samples() {
  write_inputs
  mkdir images
  # Four blank images of 28 x 28, with their labels.
  { printf '\0\0\10\3\0\0\0\4\0\0\0\34\0\0\0\34' && head -c $((4 * 784)) /dev/zero; } |
    tee images/{train,t10k}-images-idx3-ubyte >/dev/null
  printf '\0\0\10\1\0\0\0\4\0\1\2\3' | tee images/{train,t10k}-labels-idx1-ubyte >/dev/null
  expect_new_flags "$bin/wgan_gp" --data images --iterations 1
  expect_new_flags "$bin/two_models" --data images --steps 1 --batch-size 2
  expect_new_flags "$bin/plateau" --data images --epochs 1 --batch-size 2
  expect_new_flags "$bin/encoder_decoder" train --model t5 --data pairs.csv --steps 1 --batch-size 2
}

test_image_readers_and_classifier_flags() {
  "$program-pretrained" images .
  local classifier=$bin/image_classifier common=(--precision fp32 --device cpu) likelihood
  local pictures=(--data pictures --workers 1 --batch-size 2 "${common[@]}")
  local train=("$classifier" train --model resnet "${pictures[@]}" "${run[@]}" --held-out 0 --steps 2
    --freeze-backbone --image-size 40 --min-crop 0.5 --hflip 0.2)
  on_two_ranks "${train[@]}" --out out
  expect_wandb "${train[@]}"
  # The first step has a rate of 0. In the second, Adam moves each bias by the rate, towards the commoner class.
  likelihood='1 / (1 + exp(-0.02))'
  "$classifier" predict --model out "${common[@]}" --top-k 2 <<<pictures/dark/0.png >answer
  expect_count 1 '^light.*dark' answer
  expect_near "$(cut -f 2 answer)" "$likelihood"
  expect_near "$("$classifier" score --model out "${pictures[@]}" | tail -n 1)" "0.02 / 4 - log($likelihood)"
}
