# shellcheck shell=bash disable=SC2154 # scripts/gpu-check sets the variables
# The pack: what the build needs besides the compiler, CMake and NVIDIA's libraries. Source it.
#
# prefix/   header-only libraries with their CMake files; zlib, whose C code links against any glibc; and
#           shared libraries that need no more than g++ 12's libstdc++ and glibc 2.34
# spare/    what those link, for a host that lacks it
# src/      GoogleTest and Google Benchmark, as sources
# data/     the Fashion-MNIST test set
# origin    the commit that was packed, and the fingerprint of its sources

readonly pack_limit_mb=50

# copy_into FOLDER PATH...: follows links, whose targets would stay behind.
copy_into() {
  mkdir -p "$1"
  cp -RL "${@:2}" "$1"
}

# pack_shared DRAFT NAME: copies libNAME under the linker's name and the loader's, and what it links besides
# the C and C++ run times.
pack_shared() {
  local library soname path
  library=$(g++ -print-file-name="lib$2.so")
  soname=$(objdump -p "$library" | awk '$1 == "SONAME" { print $2 }')
  copy_into "$1/prefix/lib" "$library" "${library%/*}/$soname"
  while read -r path; do
    [[ -e $1/prefix/lib/${path##*/} ]] || copy_into "$1/spare" "$path"
  done < <(ldd "$library" | awk '$2 == "=>" && $1 !~ /^lib(c|m|gcc_s|stdc\+\+)\.so/ { print $3 }')
}

# describe_to_cmake DRAFT PACKAGE NAME: Debian's own CMake files name its system folders.
describe_to_cmake() {
  mkdir -p "$1/prefix/share/cmake/$2"
  cat >"$1/prefix/share/cmake/$2/$2Config.cmake" <<EOF
if(NOT TARGET $3)
  cmake_path(SET packed_prefix NORMALIZE "\${CMAKE_CURRENT_LIST_DIR}/../../..")
  add_library($3 SHARED IMPORTED)
  set_target_properties($3 PROPERTIES IMPORTED_LOCATION "\${packed_prefix}lib/lib$3.so"
                        INTERFACE_INCLUDE_DIRECTORIES "\${packed_prefix}include")
endif()
EOF
}

# Prints the linker flags with which programs find the pack's shared libraries, and what those link. A spare
# never hides the host's own: NCCL needs the libibverbs that fits the host's drivers.
pack_linker_flags() {
  local folder=$build_dir/packed/spare library known
  rm -rf "$folder"
  mkdir -p "$folder"
  known=$(PATH=$PATH:/sbin ldconfig -p 2>/dev/null) || known=
  for library in "$pack"/spare/*; do
    [[ $known == *$'\t'"${library##*/} "* ]] || ln -s "$library" "$folder"
  done
  # The older kind of run path also serves the libraries' own dependencies.
  echo "-Wl,--disable-new-dtags '-Wl,-rpath,$folder'"
}

# fetch_benchmark FOLDER: Debian has Google Benchmark's sources only as a source package. apt gets lists of
# its own, so that the system's stay as they are and root is not needed.
fetch_benchmark() (
  local target=$1 scratch
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch" || exit
  mkdir -p lists/partial "$target"
  # shellcheck disable=SC2016 # apt expands these
  apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) main' 'Origin: Debian' 'Identifier: Packages' |
    sort -u >sources.list
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$scratch/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" -o "APT::Sandbox::User=$(id -un)")
  # One unreachable source fails the update, though the others may have the package.
  "${apt[@]}" update || true
  "${apt[@]}" source --download-only benchmark
  tar -xf benchmark_*.orig.tar.* -C "$target" --strip-components=1 --no-same-owner
)

# make_pack COMMIT FINGERPRINT: needs Debian, with the packages that scripts/test installs.
make_pack() {
  local draft=$pack/draft package missing=() name size
  for package in libeigen3-dev nlohmann-json3-dev zlib1g-dev libstb-dev libcli11-dev googletest libgloo-dev \
    libyaml-cpp-dev libpcre2-dev libutf8proc-dev dataset-fashion-mnist; do
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  if ((${#missing[@]} > 0)); then
    echo "gpu-check: --pack copies from Debian's packages. As root, run: apt-get install ${missing[*]}" >&2
    return 1
  fi

  install_cudnn_frontend || return

  rm -rf "$draft"
  copy_into "$draft/prefix/include" /usr/include/{eigen3,nlohmann,CLI,stb,zlib.h,zconf.h,gloo,yaml-cpp} \
    /usr/include/{pcre2,utf8proc}.h "$cudnn_frontend"/include/*
  copy_into "$draft/prefix/share" /usr/share/eigen3
  copy_into "$draft/prefix/share/cmake" /usr/share/cmake/{nlohmann_json,CLI11}
  copy_into "$draft/prefix/lib" "/usr/lib/$(g++ -print-multiarch)/libz.a"
  for name in gloo yaml-cpp pcre2-8 utf8proc; do
    pack_shared "$draft" "$name"
  done
  describe_to_cmake "$draft" Gloo gloo
  describe_to_cmake "$draft" yaml-cpp yaml-cpp
  copy_into "$draft/src" /usr/src/googletest
  copy_into "$draft/data" /usr/share/datasets/fashion-mnist/t10k-*
  fetch_benchmark "$draft/src/benchmark"
  printf '%s\n' "$1" "$2" >"$draft/origin"

  size=$(du -sm --apparent-size "$draft" | cut -f1)
  if ((size >= pack_limit_mb)); then
    echo "gpu-check: $draft has $size MB, and a pack must stay under $pack_limit_mb MB" >&2
    return 1
  fi
  rm -rf "${pack:?}"/{prefix,spare,src,data,origin}
  mv "$draft"/* "$pack"
  rmdir "$draft"
  echo "Packed $size MB into $pack. Copy it to the GPU host with the repository."
}
