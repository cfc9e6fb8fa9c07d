#!/usr/bin/env bash
# Usage: docs_test.sh BIN_FOLDER CASE
set -euo pipefail
# shellcheck source=tests/support/shell.sh
source "$(dirname "$0")/../support/shell.sh"

bin=$(realpath "$1")
root=$(cd "$(dirname "$0")/../.." && pwd)
cd "$scratch"
# The programs would take a GPU for each rank.
export CUDA_VISIBLE_DEVICES=-1

# The best constant has a loss of 2 - pi/2 = 0.43.
readme_learns() {
  "$bin/docs_readme" | tee log
  awk 'END { exit !(NR == 5 && $1 < 0.043) }' log || fail "the loss did not fall"
}

# Knowing only how common each of its 7 bytes is gives a loss above 1.8.
gpt_learns_and_resumes_on_two_ranks() {
  printf 'lockstep%.0s' {1..40} | tr -d s >text
  "$bin/docs_gpt" text 25 | tee log
  grep -aq '^step 25,' log || fail "it did not train"
  "$bin/lockstep-run" -n 2 -- "$bin/docs_gpt" text 35 | tee log
  awk '/^step/ { ++lines; ok = $2 == "35," && $4 < 0.5 } END { exit !(ok && lines == 1) }' log ||
    fail "it did not go on learning"
  [[ -d runs/gpt/save-000002 ]] || fail "it did not add a save"
}

quotes_the_source_as_it_is() {
  local file line
  while read -r file; do
    bash "$root/tests/docs/extract_examples.sh" "$file" quoted "$root"/docs/*.md
    while read -r line; do
      grep -qF "$line" "$root/$file" || fail "$file does not have the line: $line"
    done < <(grep -v '^#line' quoted)
  done < <(grep -ohP '^ *<!-- from: \K\S+' "$root"/docs/*.md)
  [[ -s quoted ]] || fail "nothing is quoted"
}

anchors_of() {
  sed -nE 's/^#+ //p' "$1" | tr '[:upper:]' '[:lower:]' | tr -cd 'a-z0-9_ \n-' | tr ' ' -
}

# check_links FOLDER: that of the README.
check_links() {
  local page link target
  for page in "$1"/README.md "$1"/docs/*.md; do
    while read -r link; do
      target=$(dirname "$page")/${link%%#*}
      [[ $link != \#* ]] || target=$page
      [[ -e $target ]] || fail "$page links to $link, which does not exist"
      [[ $link != *\#* ]] || grep -qxF "${link#*#}" <(anchors_of "$target") || fail "$page links to $link, which is no heading"
    done < <(grep -oP '\]\(\K[^) :]+(?=\))' "$page")
  done
}

links_lead_somewhere() { check_links "$root"; }

installed_links_lead_somewhere() {
  cmake --install "$bin/.." --prefix installed >/dev/null
  check_links installed/share/doc/lockstep
  grep -qF '(../../../../include/lockstep/core/tensor.h)' installed/share/doc/lockstep/docs/api.md || fail "the headers are not linked"
}

"$2"
