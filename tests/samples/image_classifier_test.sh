#!/usr/bin/env bash
# Usage: image_classifier_test.sh PROGRAM CASE
set -euo pipefail
# shellcheck source=tests/support/shell.sh
source "$(dirname "$0")/../support/shell.sh"

program=$(realpath "$1")
root=$(realpath "$(dirname "$0")/../..")
cd "$scratch"
export OMP_NUM_THREADS=1

readonly on_two_ranks=("$(dirname "$program")/lockstep-run" -n 2 -- "$program")
readonly files=$root/tests/reference/hub/images
mkdir -p images/{colour,grey}
cp "$files"/{colour.jpg,alpha.png,cmyk.jpg} images/colour
cp "$files"/{grey.JPG,grey_alpha.PNG} images/grey
"$(dirname "$program")/random_resnet" model

fine_tunes_on_two_ranks() {
  # Five images, so that one rank's batch is sometimes empty.
  local train=("${on_two_ranks[@]}" train --device cpu --model model --data images --batch-size 2 --held-out 0 --image-size 40)
  "${train[@]}" --out unbroken --steps 4
  "${train[@]}" --out out --steps 1
  "${train[@]}" --out out --steps 4 --resume --workers 0
  cmp {out,unbroken}/model.safetensors

  "${train[@]}" --out head --steps 60 --freeze-backbone --lr 0.01 --min-crop 1 --hflip 0 --batch-size 3
  "${on_two_ranks[@]}" score --device cpu --model head --data images >stdout
  grep -qF 'Images: 5. Accuracy: 1.' stdout || fail "$(cat stdout)"
  printf '%s\r\n' images/grey/grey.JPG '' images/colour/alpha.png | "$program" predict --device cpu --model head >answers
  [[ $(cut -f1 answers | tr '\n' ,) == grey,,colour, ]] || fail "$(cat answers)"

  # As timm saves it, with the classes in another order. At this size a last batch of one image is dropped.
  sed -i 's/"colour"/"x"/; s/"grey"/"colour"/; s/"x"/"grey"/; 1a "model_args": {"num_classes": 2, "in_chans": 3},' head/config.json
  "$program" train --device cpu --model head --data images --out more --steps 2 --batch-size 4 --held-out 0 --image-size 32 >stdout
  grep -qxF 'Classes: 2.' stdout || fail "the head was not kept: $(cat stdout)"
}

refuses_bad_input() {
  local train=(train --device cpu --model model --data images --out out --held-out 0 --steps 1)
  expect_error "no class 'colour'" score --device cpu --model model --data images
  expect_error 'no subfolder' "${train[@]}" --data images/grey
  head -c 700 "$files/colour.jpg" >images/grey/cut.jpg
  expect_error images/grey/cut.jpg "${train[@]}"
  sed -i s/resnet10t/vit_base/ model/config.json
  expect_error vit_base "${train[@]}"
}

"$2"
