#!/usr/bin/env bash
# Usage: encoder_decoder_test.sh PROGRAM CASE
set -euo pipefail
# shellcheck source=tests/support/shell.sh
source "$(dirname "$0")/../support/shell.sh"

program=$(realpath "$1")
root=$(realpath "$(dirname "$0")/../..")
cd "$scratch"
export OMP_NUM_THREADS=1

readonly tiny=$root/tests/reference/t5/gated
printf 'source\ttarget\ncat\tKatze\ndog\tHund\nsat\tsaß\n' >pairs.tsv

score() {
  "$program" score --device cpu --data pairs.tsv "$@" | tail -n 1
}

learns_from_scratch() {
  "$program" train --device=cpu --data=pairs.tsv --out=out --steps=60 --held_out=0 --lr=0.003
  holds "$(score --model out) < 0.1"
  printf '\xef\xbb\xbfdog\r\n\r\ncat\r\nsat' | "$program" generate --device cpu --model out --batch-size 3 >answers
  printf 'Hund\n\nKatze\nsaß\n' | diff - answers
  [[ $(echo 'a<extra_id_0>' | "$program" tokenize --model out) == '100 259 1' ]] || fail "the ids are not ByT5's"
  grep -q held_out_loss out/logs/metrics.jsonl || fail "no held-out loss was logged"
  "$program" score --device cpu --model out --data pairs.tsv --max-target-tokens 5 >stdout
  grep -qF '1 of 3 targets to 5' stdout || fail "the truncation was not reported"
  printf 'cat\n\nlonger\n' | "$program" generate --device cpu --model out --max-source-tokens 4 --max-new-tokens 2 2>stderr
  grep -qF 'Truncated 1 of 3 lines to 4 tokens.' stderr || fail "the truncated line was not reported"
  grep -qF 'Cut off 2 of 3 outputs' stderr || fail "the unfinished outputs were not reported"
}

fine_tunes_on_two_ranks() {
  local launch=("$(dirname "$program")/lockstep-run" -n 2 -- "$program") alone together
  "${launch[@]}" train --device cpu --model "$tiny" --data pairs.tsv --out out --steps 6 --held-out 0 --lr 0.01 \
    --batch-size 1 --accumulation 2 --freeze-encoder --optimizer adafactor --precision bf16 \
    --checkpoint-activations | tee stdout
  [[ $(grep -c 'loss went from' stdout) == 1 ]] || fail "the result was not printed exactly once"
  cmp "$tiny/spiece.model" out/spiece.model
  alone=$(score --model out)
  holds "$alone < $(score --model "$tiny")"
  together=$("${launch[@]}" score --device cpu --model out --data pairs.tsv --batch-size 1 | tail -n 1)
  holds "($alone - ${together##* }) ^ 2 < 1e-10"
}

resumes_after_a_signal() {
  local train=("$program" train --device cpu --data pairs.tsv --batch-size 1) status=0 steps
  "${train[@]}" --out stopped --steps 1000000 >stdout &
  until grep -qs train_loss stopped/logs/metrics.jsonl; do
    kill -0 $! || fail "the run ended by itself"
    sleep 0.05
  done
  kill -TERM $!
  wait $! || status=$?
  ((status == 130)) || fail "the stopped run exited with $status"
  steps=$(($(sed -nE 's/^Stopped after step ([0-9]+).*/\1/p' stdout) + 3))

  "${train[@]}" --out stopped --steps $steps --resume
  "${train[@]}" --out unbroken --steps $steps
  cmp {stopped,unbroken}/model.safetensors
  diff {stopped,unbroken}/logs/metrics.jsonl
}

refuses_bad_input() {
  cp -r "$tiny" model
  local train=(train --device cpu --data pairs.tsv)
  expect_error 'train, score, generate' translate
  expect_error '--out is required' "${train[@]}"
  expect_error '--data is required' score --model model
  expect_error '--model is required' generate
  expect_error missing.tsv score --model model --data missing.tsv
  expect_error 'adamw|adafactor' "${train[@]}" --out out --optimizer sgd
  expect_error 'hold out 3 of 3' "${train[@]}" --out out --held-out 3
  expect_error pairs.tsv/out "${train[@]}" --out pairs.tsv/out
  expect_error "the model's own" "${train[@]}" --model model --out ./model/
  diff -r "$tiny" model
  sed -i 's/"t5"/"marian"/' model/config.json
  expect_error 'not "marian"' generate --device cpu --model model
}

makes_pairs_of_a_dictionary() {
  cat >dictionary <<'END'
# Version :: This is no pair.
Haus {n} | Das ist ein Haus.; Ein Haus ist das. :: house | That is a house.
Über uns wohnt niemand. | Er ist sehr gut. [ugs.] :: Nobody lives above us. | He is very good.
Die Teile passen nicht. | Teil {m} :: The parts do not match.
Das ist doppelt da. :: That is a house.
END
  "$root/scripts/make-translation-pairs" made.tsv dictionary
  printf '%s\t%s\n' source target 'translate English to German: That is a house.' 'Das ist ein Haus.' \
    'translate English to German: Nobody lives above us.' 'Über uns wohnt niemand.' | diff - made.tsv
  ! "$root/scripts/make-translation-pairs" pairs.tsv dictionary || fail "other pairs were replaced"
}

"$2"
