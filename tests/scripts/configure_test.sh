#!/usr/bin/env bash
# Configures the library on hosts that are made up from links to this one's toolkit.
# Usage: configure_test.sh CASE TOOLKIT CUBLASLT_LIBRARY CUBLAS_HEADERS NVTX_HEADERS
set -euo pipefail
# shellcheck source=tests/support/shell.sh
source "$(dirname "$0")/../support/shell.sh"

source_dir=$(realpath "$(dirname "$0")/../..")
toolkit=$(realpath "$2")
readonly cublaslt=$3 cublas_headers=$4 nvtx_headers=$5
unset CUDAARCHS CUDACXX CUDA_HOME CUDA_PATH
mkdir "$scratch/bin"
PATH=$scratch/bin:$PATH

# with_cards CAPABILITY...
with_cards() {
  printf '#!/bin/sh\nprintf "%%s\\n" %s\n' "$*" >"$scratch/bin/nvidia-smi"
  chmod +x "$scratch/bin/nvidia-smi"
}

# configure_says TEXT FLAG...
configure_says() {
  cmake -S "$source_dir" -B "$scratch/build" -G Ninja -DLOCKSTEP_TESTS=OFF "${@:2}" 2>&1 | tee "$scratch/log" || true
  tr -s '\n ' ' ' <"$scratch/log" | grep -qF -- "$1" || fail "it did not say '$1'"
}

honours_cudaarchs() {
  with_cards 7.0
  CUDAARCHS='80;86' configure_says 'for architectures 80;86'
}

leaves_out_cuda_for_an_old_card() {
  with_cards 7.0
  configure_says 'LOCKSTEP_CUDA is ON, but the card here is sm_70' -DLOCKSTEP_CUDA=ON
  configure_says 'for the CPU only, because the card here is sm_70 and CUDA 13 needs sm_75' -DLOCKSTEP_CUDA=AUTO
  [[ -f $scratch/build/build.ninja ]] || fail 'it did not configure'
  with_cards 6.1 8.6
  configure_says 'for architectures 86'
}

takes_the_libraries_from_pip() {
  if ! command -v python3 >/dev/null || compgen -G '/usr/lib/*/libcublasLt.so*' >/dev/null; then
    echo "Skipped: this needs python3, and no cuBLASLt in the system's folders" && exit 77
  fi
  local bare=$scratch/cuda pip=$scratch/site/nvidia/cu13 name
  mkdir -p "$bare" "$pip"/{include,lib}
  cp -rsL "$toolkit"/{bin,include,lib64,nvvm} "$bare"
  rm -rf "$bare"/include/{cublas*,nvtx3} "$bare"/lib64/libcublas* "$bare"/lib64/stubs/libcublas*
  cp -rL "$cublas_headers"/cublas*.h "$nvtx_headers/nvtx3" "$pip/include"
  ln -s "$(realpath "$cublaslt")" "$pip/lib/libcublasLt.so.13"
  for name in cuda_runtime_api driver_types library_types cuComplex; do
    echo '#error this is the second set of runtime headers' >"$pip/include/$name.h"
  done

  PATH=$bare/bin:$PATH PYTHONPATH=$scratch/site${PYTHONPATH:+:$PYTHONPATH} \
    configure_says "found $pip/lib/libcublasLt.so.13" -DLOCKSTEP_CUDA=ON "-DCUDAToolkit_ROOT=$bare" \
    -DCMAKE_IGNORE_PREFIX_PATH=/usr/local  # where the toolkit may have links
  ninja -C "$scratch/build" kernels/cuda/CMakeFiles/lockstep_cuda_host.dir/{vendor/cublaslt,runtime/profiling}.cc.o
  grep -qF "NVTX_INCLUDE_DIR:PATH=$pip/include" "$scratch/build/CMakeCache.txt" || fail 'NVTX is not from pip'
}

"$1"
