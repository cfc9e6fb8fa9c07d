# shellcheck shell=bash
# Set-up that the scripts share. Source it.
#
# LOCKSTEP_BUILD_DIR    the build folder, relative to the repository (default: build)
# LOCKSTEP_CMAKE_FLAGS  more flags for CMake, separated by spaces

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build_dir=$(cd "$root" && realpath -m "${LOCKSTEP_BUILD_DIR:-build}")
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(env -u OMP_NUM_THREADS nproc)}

# NVIDIA's wheel of cudnn-frontend is kept in the user's cache, so that clones share it, and ccache its object.
cudnn_frontend_version=1.18.0
cudnn_frontend=${XDG_CACHE_HOME:-$HOME/.cache}/lockstep/cudnn-frontend-$cudnn_frontend_version
export CUDNN_FRONTEND_ROOT=${CUDNN_FRONTEND_ROOT:-$cudnn_frontend}

is_debian_like() {
  command -v apt-get >/dev/null && command -v dpkg-query >/dev/null
}

# install_packages PACKAGE...: installs the Debian packages that are missing, and says which.
install_packages() {
  if ! is_debian_like; then
    echo "This system has no apt, so nothing is installed. It needs its equivalents of: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) != installed* ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]} > 0)) || return 0

  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "Packages are missing and there is no sudo. As root, run: apt-get install ${missing[*]}" >&2
      exit 1
    fi
    as_root=(sudo)
  fi
  echo "Installing with apt-get: ${missing[*]}"
  # One unreachable source fails the update, though the others may have all that is needed.
  "${as_root[@]}" apt-get update -qq || true
  if ! "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}"; then
    echo "Could not install: ${missing[*]}" >&2
    exit 1
  fi
}

# Puts the wheel's headers and their licence into $cudnn_frontend, unless they are there.
install_cudnn_frontend() (
  [[ ! -d $cudnn_frontend ]] || exit 0
  python3 -m pip --version >/dev/null 2>&1 || install_packages python3-pip
  echo "Installing into $cudnn_frontend: the headers of nvidia-cudnn-frontend $cudnn_frontend_version"
  mkdir -p "${cudnn_frontend%/*}" && draft=$(mktemp -d "$cudnn_frontend.XXXXXX") || exit
  trap 'rm -rf "$draft"' EXIT
  # The headers are the same for every Python, but this release has no wheel for the newest.
  python3 -m pip install --quiet --disable-pip-version-check --no-deps --no-compile --only-binary=:all: \
    --python-version 3.11 --target "$draft/wheel" "nvidia-cudnn-frontend==$cudnn_frontend_version" &&
    mkdir "$draft/kept" && mv "$draft"/wheel/{include,*.dist-info/licenses} "$draft/kept" || exit
  # Another build may have been quicker.
  mv -T "$draft/kept" "$cudnn_frontend" 2>/dev/null || [[ -d $cudnn_frontend ]]
)

# set_up FLAG...: installs what the build needs, and configures it, by default for this machine's processor.
# shellcheck disable=SC2120 # most scripts have no flags to add
set_up() {
  install_packages g++ cmake ninja-build ccache libeigen3-dev nlohmann-json3-dev zlib1g-dev libstb-dev \
    libcli11-dev libgloo-dev libyaml-cpp-dev libpcre2-dev libutf8proc-dev libjpeg-dev libpng-dev libdnnl-dev \
    libgtest-dev libgmock-dev libbenchmark-dev libboost-context-dev dataset-fashion-mnist
  local flags
  read -ra flags <<<"${LOCKSTEP_CMAKE_FLAGS:-}"
  if [[ "$* ${flags[*]}" != *LOCKSTEP_CUDA=OFF* && $CUDNN_FRONTEND_ROOT == "$cudnn_frontend" ]] &&
    PATH=$PATH:/usr/local/cuda/bin command -v nvcc >/dev/null; then
    install_cudnn_frontend || echo 'Could not install cudnn-frontend. The build goes on without it.' >&2
  fi
  cmake -S "$root" -B "$build_dir" -G Ninja -DLOCKSTEP_CPU=native "$@" "${flags[@]}"
}

# build TARGET...
build() {
  cmake --build "$build_dir" --parallel "$jobs" --target "$@"
}
