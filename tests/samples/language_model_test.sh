#!/usr/bin/env bash
# Usage: language_model_test.sh PROGRAM CASE
set -euo pipefail
# shellcheck source=tests/support/shell.sh
source "$(dirname "$0")/../support/shell.sh"

program=$(realpath "$1")
root=$(realpath "$(dirname "$0")/../..")
cd "$scratch"
export OMP_NUM_THREADS=1

readonly on_two_ranks=("$(dirname "$program")/lockstep-run" -n 2 -- "$program")
printf '{"text": "%s"}\n' 'one two' 'red fox\nruns' >texts.jsonl

score() {
  "$program" score --device cpu --data texts.jsonl "$@" | tail -n 1
}

# The tiny GPT-2 in model/, with the tokenizer of a model from scratch.
make_model() {
  "$program" train --device cpu --data texts.jsonl --out bytes --steps 1 >/dev/null
  cp -r "$root/tests/reference/hub/gpt2" model
  cp bytes/tokenizer* model
}

learns_from_scratch() {
  cat texts.jsonl texts.jsonl texts.jsonl texts.jsonl >more.jsonl
  "$program" train --device cpu --data more.jsonl --out out --steps 60 --context 12 --held-out 0 --lr 0.003
  holds "$(score --model out) < 0.3"
  printf '\xef\xbb\xbfone\r\n\r\nred f' | "$program" generate --device cpu --model out --batch-size 3 >answers
  printf ' two\n\nox runs\n' | diff - answers
  [[ $("$program" generate --device cpu --model out --prompt 'red f') == $'ox\nruns' ]] || fail "the line break is lost"
  [[ $(printf ' a<|endoftext|>\n\n' | "$program" tokenize --model out | tr '\n' ,) == '32 97 256,,' ]] || fail "wrong ids"
  local sample=("$program" generate --device cpu --model out --prompt o --temperature 9 --max-new-tokens 20)
  [[ $("${sample[@]}" --seed 1) == "$("${sample[@]}" --seed 1)" ]] || fail "a seed does not repeat"
  [[ $("${sample[@]}" --seed 1) != "$("${sample[@]}" --seed 2)" ]] || fail "the seed is ignored"
}

tunes_adapters_on_two_ranks() {
  make_model
  # Three blocks, so that one rank's batch is sometimes empty.
  local train=("${on_two_ranks[@]}" train --device cpu --model model --data texts.jsonl --context 8 --batch-size 1
    --held-out 0 --lr 0.02 --lora-rank 2 --lora-dropout 0.1 --precision bf16 --checkpoint-activations)
  "${train[@]}" --out unbroken --steps 9
  "${train[@]}" --out out --steps 3
  "${train[@]}" --out out --steps 9 --resume
  cmp {out,unbroken}/adapter_model.safetensors
  holds "$(score --model out) < $(score --model model) - 0.1"
  "$program" merge --model out --out merged
  [[ $(score --model merged) == "$(score --model out)" ]] || fail "merging changed the loss"
  rm unbroken/tokenizer*
  [[ $(echo a | "$program" tokenize --model unbroken) == 97 ]] || fail "the model's tokenizer was not found"

  cp merged/model.safetensors model
  if "${train[@]}" --out out --steps 10 --resume 2>stderr; then fail "it resumed on another model"; fi
  grep -q 'cannot resume' stderr || fail "$(cat stderr)"
}

refuses_bad_input() {
  make_model
  local train=(train --device cpu --data texts.jsonl --out out)
  expect_error 'train, score, generate, tokenize or merge' chat
  expect_error 'needs a whole pretrained model' "${train[@]}" --lora-rank 2
  expect_error 'need --lora-rank' "${train[@]}" --model model --lora-alpha 2
  expect_error q_proj "${train[@]}" --model model --lora-rank 2 --lora-targets c_attn,q_proj
  expect_error 'only 32 positions' "${train[@]}" --model model --context 33
  expect_error '"body"' score --model model --data texts.jsonl --text-column body
  expect_error 'fills the model' generate --device cpu --model model --prompt "$(seq 32)"
  expect_error temperature generate --device cpu --model model --prompt a --temperature -1
  expect_error 'is not a folder' generate --device cpu --model openai-community/gpt2
  expect_error 'not empty' merge --model model --out bytes
}

# From a stand-in for curl, which copies from a folder.
downloads_a_sharded_model() {
  mkdir bin
  cat >bin/curl <<'END'
#!/usr/bin/env bash
if cp "$SERVED/${*: -1:1}" "${*: -2:1}" 2>/dev/null; then printf 200; else printf 404; fi
END
  chmod +x bin/curl
  mkdir -p served/google-t5/t5-small/resolve
  cp -r "$root/tests/reference/hub/llama" served/google-t5/t5-small/resolve/main
  export PATH=$PWD/bin:$PATH SERVED=$PWD HF_ENDPOINT=served
  "$root/scripts/download-t5" out
  diff -r -x .downloaded-from "$root/tests/reference/hub/llama" out

  sed -i 's|"model-00001|"../model-00001|' served/google-t5/t5-small/resolve/main/*.index.json
  local program=$root/scripts/download-model
  expect_error 'not a file of the model' second google-t5/t5-small
  expect_error 'holds something other' out google-t5/other
}

"$2"
