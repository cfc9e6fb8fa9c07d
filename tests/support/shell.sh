# shellcheck shell=bash
# What every shell test needs. Source it.

# An empty folder, which is removed at the end.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

fail() {
  echo "FAILED: $*" >&2
  exit 1
}
