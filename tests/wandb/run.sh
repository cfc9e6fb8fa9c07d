#!/usr/bin/env bash
# Usage: run.sh BIN_FOLDER [-k CASE]
set -euo pipefail

here=$(realpath "$(dirname "$0")")
venv=${XDG_CACHE_HOME:-$HOME/.cache}/lockstep/wandb-venv
if [[ ! -f $venv/installed ]]; then
  echo "Skipped: the wandb package is not installed; run tests/wandb/install.sh"
  exit 77
fi
WANDB_ERROR_REPORTING=false LOCKSTEP_BIN=$(realpath "$1") PATH=$venv/bin:$PATH exec python3 "$here/wandb_test.py" --verbose "${@:2}"
