#!/usr/bin/env bash
# Build llama-server for this machine, and put it where Warmslot looks first.
set -euo pipefail

readonly REPOSITORY=https://github.com/ggml-org/llama.cpp
readonly TESTED_REF=b9222

usage() {
    cat <<END
Usage: ${0##*/} [options]

  --backend NAME  auto, cuda, metal or cpu (default: auto)
  --ref REF       the llama.cpp tag, branch or full commit id to fetch (default: $TESTED_REF)
  --source DIR    build this source tree instead of fetching one
  --prefix DIR    install as DIR/bin/llama-server (default: $(warmslot_home))
  --jobs N        compilers to run at once (default: one for each core)
  --dry-run       check the prerequisites and print the commands, changing nothing
END
}

say() { printf '%s\n' "$*" >&2; }
die() { say "error: $*"; exit 1; }
has() { command -v "$1" >/dev/null; }
absolute() { case $1 in /*) printf '%s\n' "$1" ;; *) printf '%s\n' "$PWD/$1" ;; esac; }

run() {
    printf '+'; printf ' %q' "$@"; printf '\n'
    $dry_run || "$@"
}

# The same folder as warmslot.paths.home().
warmslot_home() {
    case ${WARMSLOT_HOME:-} in
        \~ | \~/*) printf '%s\n' "$HOME${WARMSLOT_HOME:1}" ;;
        ?*) absolute "$WARMSLOT_HOME" ;;
        *) printf '%s\n' "$(data_home)/warmslot" ;;
    esac
}

data_home() {
    if [[ ${XDG_DATA_HOME:-} == /* ]]; then
        printf '%s\n' "$XDG_DATA_HOME"
    elif [[ $system == Darwin ]]; then
        printf '%s\n' "$HOME/Library/Application Support"
    else
        printf '%s\n' "$HOME/.local/share"
    fi
}

parse_options() {
    backend=auto ref='' source='' prefix=$(warmslot_home) jobs='' dry_run=false
    while (($#)); do
        case $1 in
            --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
            --backend | --ref | --source | --prefix | --jobs)
                [[ -n ${2:-} && $2 != -* ]] || die "$1 needs a value"
                printf -v "${1#--}" %s "$2"
                shift 2
                ;;
            --dry-run) dry_run=true; shift ;;
            -h | --help) usage; exit ;;
            *) die "unknown option $1 (see --help)" ;;
        esac
    done
    jobs=${jobs:-$(getconf _NPROCESSORS_ONLN)}
    prefix=$(absolute "$prefix")
    [[ $jobs =~ ^[1-9][0-9]*$ ]] || die "--jobs must be a whole number above 0, not $jobs"
    [[ $backend =~ ^(auto|cuda|metal|cpu)$ ]] || die "--backend must be auto, cuda, metal or cpu, not $backend"
    [[ -z $source || -z $ref ]] || die "give --source or --ref, not both"
    [[ -z $source || -f $source/CMakeLists.txt ]] || die "$source is not a source tree: it has no CMakeLists.txt"
}

check_prerequisites() {
    local missing=''
    has cmake || missing+=", cmake"
    has ninja || has make || missing+=", make (or ninja)"
    [[ -n ${CXX:-} ]] || has c++ || has g++ || has clang++ || missing+=", a C++ compiler"
    [[ -n $source ]] || has git || missing+=", git"
    [[ -n $missing ]] || return 0
    if [[ $system == Darwin ]]; then
        die "missing ${missing:2}. Try: xcode-select --install; brew install cmake"
    fi
    die "missing ${missing:2}. On Debian or Ubuntu: apt install build-essential cmake git"
}

find_nvcc() {
    local candidate
    for candidate in "${CUDACXX:-}" nvcc "${CUDA_HOME:-${CUDA_PATH:-/usr/local/cuda}}/bin/nvcc"; do
        if command -v "$candidate"; then return; fi
    done
}

# The compute capabilities of the GPUs present, as CMake lists them: "86;89".
gpu_architectures() {
    nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
        grep -E '^[0-9]+\.[0-9]+$' | tr -d . | sort -un | paste -sd ';' - || true
}

detect_backend() {
    if [[ $system == Darwin && $(uname -m) == arm64 ]]; then
        echo metal
    elif nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null; then
        echo cuda
    else
        echo cpu
    fi
}

choose_flags() {
    flags=(
        -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
        -DGGML_NATIVE=ON
        # Warmslot uses neither the web page, which needs npm or a download, nor older builds' libcurl.
        -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_CURL=OFF --no-warn-unused-cli
    )
    if has ninja; then flags+=(-G Ninja); fi
    case $backend in
        cpu) flags+=(-DGGML_METAL=OFF) ;;
        cuda) add_cuda_flags ;;
        metal)
            [[ $system == Darwin ]] || die "the metal backend needs macOS"
            # With the shaders inside it, the program is the only file to install.
            flags+=(-DGGML_METAL=ON -DGGML_METAL_EMBED_LIBRARY=ON)
            ;;
    esac
}

add_cuda_flags() {
    local nvcc architectures
    nvcc=$(find_nvcc)
    [[ -n $nvcc ]] || die "missing nvcc. Install the CUDA toolkit or set CUDA_HOME, or pass --backend cpu"
    architectures=${CUDAARCHS:-$(gpu_architectures)}
    [[ -n $architectures ]] || die "nvidia-smi shows no GPU to build for. Name one, as in CUDAARCHS=89"
    say "CUDA toolkit: $nvcc; GPU architectures: $architectures"
    flags+=(-DGGML_CUDA=ON "-DCMAKE_CUDA_COMPILER=$nvcc" "-DCMAKE_CUDA_ARCHITECTURES=$architectures")
}

fetch_source() {
    ref=${ref:-$TESTED_REF} source=$work/source
    run git init --quiet "$source"
    run git -C "$source" fetch --depth 1 "$REPOSITORY" "$ref" ||
        die "could not fetch $ref from $REPOSITORY. With a copy of the source, pass --source DIR"
    run git -C "$source" checkout --quiet FETCH_HEAD
    # llama.cpp counts commits for its build number, and a shallow fetch has one.
    if [[ $ref =~ ^b[0-9]+$ ]]; then flags+=("-DLLAMA_BUILD_NUMBER=${ref#b}"); fi
}

build_and_install() {
    local built=$work/build/bin/llama-server
    run cmake -S "$source" -B "$work/build" "${flags[@]}" || die "CMake could not configure the build"
    run cmake --build "$work/build" --config Release --target llama-server --parallel "$jobs" ||
        die "the build failed. If a compiler was killed for lack of memory, lower --jobs"
    run "$built" --version || die "the new llama-server does not run, so it was not installed"
    run mkdir -p "$prefix/bin"
    run mv -f "$built" "$prefix/bin/llama-server"
}

main() {
    system=$(uname -s)
    parse_options "$@"
    check_prerequisites
    if [[ $backend == auto ]]; then backend=$(detect_backend); fi
    say "Backend: $backend"
    choose_flags

    # Working inside the prefix makes the last step a rename: the old program stays until the new one runs.
    work=$prefix/build.XXXXXX
    if ! $dry_run; then
        mkdir -p "$prefix"
        work=$(mktemp -d "$work")
        trap 'rm -rf "$work"' EXIT
    fi
    [[ -n $source ]] || fetch_source
    build_and_install

    $dry_run || say "Installed $prefix/bin/llama-server"
    if [[ $prefix != "$(warmslot_home)" ]]; then
        say "To use it, put this in Warmslot's configuration: llama_server: $prefix/bin/llama-server"
    fi
}

main "$@"
