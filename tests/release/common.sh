# shellcheck shell=bash
# Source it with the arguments BIN RELEASE. It loads that release's cases.sh, and moves to an empty folder.
# shellcheck disable=SC2034  # The variables are for cases.sh.

releases=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
# shellcheck source=tests/support/shell.sh
source "$releases/../support/shell.sh"

bin=$(realpath "$1")
release=$2
folder=$releases/$release
stored=$folder/stored
tiny_t5=$releases/../reference/t5/relu
export OMP_NUM_THREADS=1

# Prints the checksum of every file in the release's folder but the list itself.
checksums() {
  (cd "$folder" && find . -type f ! -path ./SHA256SUMS -print0 | LC_ALL=C sort -z | xargs -0 sha256sum)
}

# shellcheck source=/dev/null
source "$folder/cases.sh"
cd "$scratch" || exit
