#!/usr/bin/env bash
# Builds the project in this folder outside the checkout, and trains its model on two ranks.
# Usage: package_test.sh installed BUILD_FOLDER HAS_DECODERS | archive FILE | fetched [CMAKE_FLAG...]
set -euo pipefail
# shellcheck source=tests/support/shell.sh
source "$(dirname "$0")/../support/shell.sh"

here=$(cd "$(dirname "$0")" && pwd)

train_with() {
  mkdir -p "$scratch/project"
  cp "$here"/{CMakeLists.txt,train.cc,pretrained.cc} "$scratch/project"
  cmake -S "$scratch/project" -B "$scratch/build" -G Ninja "$@"
  cmake --build "$scratch/build" --parallel "$(env -u OMP_NUM_THREADS nproc)"
  ctest --test-dir "$scratch/build" --output-on-failure --no-tests=error
}

installed() {
  cmake --install "$1" --prefix "$scratch/first" >/dev/null
  mv "$scratch/first" "$scratch/moved"
  # Only where a path starts: a checkout at /lockstep is not named by bin/lockstep-run.
  local checkout start='(^|[^\w}]|-[IL]|-isystem)'
  checkout=$(realpath "$here/../..")
  if grep -rP "$start\\Q$checkout\\E" "$scratch/moved" --include='*.cmake'; then fail "it names the checkout"; fi
  # First as on a machine without the optional packages.
  train_with -DCMAKE_PREFIX_PATH="$scratch/moved" -DCMAKE_DISABLE_FIND_PACKAGE_{JPEG,PNG}=ON \
    -DLOCKSTEP_{pcre2,utf8proc}_LIBRARY=OFF
  [[ $2 == 1 ]] || return 0
  train_with -U 'CMAKE_DISABLE_FIND*' -U 'LOCKSTEP_*' -DWITH_HUB=ON
}

# own_kernel BUILD FLAG...
own_kernel() {
  cmake --install "$1" --prefix "$scratch/installed" >/dev/null
  cmake -S "$here/../../samples/projects/own_kernel" -B "$scratch/build" -G Ninja \
    -DCMAKE_PREFIX_PATH="$scratch/installed" "${@:2}"
  cmake --build "$scratch/build"
  ctest --test-dir "$scratch/build" --output-on-failure --no-tests=error
}

# Needs qemu-user, to stand in for processors at and below the baseline.
archive() {
  local name
  name=$(basename "$1" .tar.gz)
  tar -xf "$1" -C "$scratch"
  train_with -DCMAKE_PREFIX_PATH="$scratch/$name"
  [[ $name == *x86-64-v3* ]] || return 0
  qemu-x86_64 -cpu Haswell "$scratch/build/train" 2>/dev/null | grep 'the slope 3.00' || fail "it needs more than it says"
  if qemu-x86_64 -cpu Nehalem "$scratch/build/train" 2>"$scratch/log"; then fail "it ran below its baseline"; fi
  grep 'needs an x86-64-v3 processor' "$scratch/log" || fail "no clear message: $(cat "$scratch/log")"
}

# Takes the checkout's last commit.
fetched() {
  train_with -DLOCKSTEP_URL="file://$(git -C "$here" rev-parse --show-toplevel)" \
    -DLOCKSTEP_TAG="$(git -C "$here" rev-parse HEAD)" "$@"
  [[ $(ls "$scratch/build/_deps/lockstep-build/bin") == lockstep-run ]] || fail "it built more than the library"
}

"$@"
