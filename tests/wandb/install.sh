#!/usr/bin/env bash
# Installs the wandb package for the test `wandb`. It goes into the user's cache, so that clones share it.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../../scripts/common.sh"

venv=${XDG_CACHE_HOME:-$HOME/.cache}/lockstep/wandb-venv
packages=(wandb==0.32.0 pillow==13.0.0)
[[ $(cat "$venv/installed" 2>/dev/null) != "${packages[*]}" ]] || exit 0
install_packages python3 python3-venv
echo "Installing into $venv: ${packages[*]}"
python3 -m venv --clear "$venv"
# Python compiles the few modules that it needs sooner than pip compiles them all.
"$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile "${packages[@]}"
echo "${packages[*]}" >"$venv/installed"
