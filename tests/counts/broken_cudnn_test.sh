#!/usr/bin/env bash
# Plans with a copy of the real cuDNN that lacks one of its parts. That must be an error, never a fallback.
# Usage: broken_cudnn_test.sh DRY_RUN_TESTS CUDNN_LIBRARY
set -euo pipefail
# shellcheck source=tests/support/shell.sh
source "$(dirname "$0")/../support/shell.sh"

for part in heuristic engines_precompiled engines_runtime_compiled; do
  # Empty files, which are found first, keep cuDNN from loading the part from anywhere else.
  mkdir "$scratch/$part"
  ln -s "$(dirname "$2")"/libcudnn*.so.9 "$scratch/$part"
  rm "$scratch/$part/libcudnn_$part.so.9"
  for copy in "$(dirname "$2")/libcudnn_$part".so*; do touch "$scratch/$part/${copy##*/}"; done
  if LD_LIBRARY_PATH=$scratch/$part${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
    "$1" '--gtest_filter=*PlansSeededRandomConvolutions/H100' >"$scratch/log" 2>&1; then
    fail "it planned without libcudnn_$part"
  fi
  grep -m 1 'the installation of cuDNN .* is broken' "$scratch/log" || fail "no cause is named: $(head "$scratch/log")"
  if grep 'lockstep: fallback' "$scratch/log"; then fail "it fell back without libcudnn_$part"; fi
done
