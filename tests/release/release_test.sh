#!/usr/bin/env bash
# Usage: release_test.sh BIN RELEASE CASE
# Runs test_CASE, from here or from the release's cases.sh, with the programs in BIN.
set -euo pipefail
# shellcheck source=tests/release/common.sh
source "$(dirname "$0")/common.sh" "$1" "$2"

test_folder_is_unchanged() {
  checksums | diff "$folder/SHA256SUMS" - ||
    fail "tests/release/$release was changed. Restore it, and make the library work with it as it is."
}

# The build tree has every header, so compiling does not show that one is installed.
test_headers_are_installed() {
  local header
  sed -nE 's|^#include <lockstep/(.*)>$|\1|p' "$folder/headers.h" >headers
  [[ -s headers ]] || fail "headers.h includes nothing"
  while read -r header; do
    grep -qxF "$header" "$bin/../installed_headers.txt" ||
      fail "$header of $release is not installed. Keep it, and have lockstep.h reach it."
  done <headers
}

"test_$3"
