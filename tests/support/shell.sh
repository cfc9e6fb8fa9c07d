# shellcheck shell=bash
# What every shell test needs. Source it.

# An empty folder, which is removed at the end.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# A test may set this to a file, which `fail` then prints.
failure_log=

fail() {
  [[ -z $failure_log ]] || cat "$failure_log" >&2
  echo "FAILED: $*" >&2
  exit 1
}

# expect_failure TEXT ARGUMENT...: $program says TEXT on standard error, and exits with 1. Its output is left in
# the files stdout and stderr.
expect_failure() {
  local text=$1 status=0
  shift
  "${program:?}" "$@" >stdout 2>stderr </dev/null || status=$?
  cat stderr
  ((status == 1)) || fail "'$*' exited with $status"
  grep -qF -- "$text" stderr || fail "'$*' did not say '$text'"
}

# expect_error TEXT ARGUMENT...: the same, and it says so in one line.
expect_error() {
  expect_failure "$@"
  [[ $(wc -l <stderr) == 1 ]] || fail "'${*:2}' did not print exactly one line"
}

# holds CONDITION: arithmetic on real numbers.
holds() {
  awk "BEGIN { exit !($1) }" || fail "it is not true that $1"
}
