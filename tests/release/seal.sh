#!/usr/bin/env bash
# Usage: tests/release/seal.sh BIN RELEASE
# Writes a new release's stored/ with the programs in BIN, which must be that release's, and its SHA256SUMS.
set -euo pipefail
if (($# != 2)); then
  echo "usage: tests/release/seal.sh BIN RELEASE" >&2
  exit 1
fi
# shellcheck source=tests/release/common.sh
source "$(dirname "$0")/common.sh" "$1" "$2"

[[ ! -e $folder/SHA256SUMS && ! -e $stored ]] || fail "$release already has stored/ or SHA256SUMS"
version=$("$bin/lockstep-run" --version)
grep -qwF "$release" <<<"$version" || fail "$bin is a build of '$version', not of $release"

mkdir stored
write_stored
if grep -rlF -e "$scratch" -e "$bin" -e "$releases" stored; then fail "these files hold a path of this machine"; fi
cp -r stored "$stored"
checksums >"$scratch/SHA256SUMS"
cp "$scratch/SHA256SUMS" "$folder"
echo "Wrote stored/ and SHA256SUMS in tests/release/$release. Commit them."
