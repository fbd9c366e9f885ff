#!/usr/bin/env bash
# Build llama-server for this machine, and put it where Warmslot looks first.
set -euo pipefail

readonly REPOSITORY=https://github.com/ggml-org/llama.cpp
readonly TESTED_REF=b11669
readonly AMD=0x1002 INTEL=0x8086
readonly VULKAN_TOOLS='On Debian or Ubuntu: apt install libvulkan-dev glslc spirv-headers'

usage() {
    cat <<END
Usage: ${0##*/} [options] [-- CMAKE_FLAG...]

  --backend NAME  auto, cuda, rocm, vulkan, metal or cpu (default: auto)
  --ref REF       the llama.cpp tag, branch or full commit id to fetch (default: $TESTED_REF)
  --source DIR    build this source tree instead of fetching one
  --prefix DIR    install as DIR/bin/llama-server (default: $(warmslot_home))
  --jobs N        compilers to run at once (default: one for each core)
  --ui            include llama.cpp's chat page, which needs npm or a download
  --no-rpc        leave out RPC, and the rpc-server program that is installed beside llama-server
  --dry-run       check the prerequisites and print the commands, changing nothing

What follows -- goes to CMake, after the script's own flags.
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
    backend=auto ref='' source='' prefix=$(warmslot_home) jobs='' ui=OFF rpc=ON dry_run=false
    while (($#)); do
        case $1 in
            --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
            --backend | --ref | --source | --prefix | --jobs)
                [[ -n ${2:-} && $2 != -* ]] || die "$1 needs a value"
                printf -v "${1#--}" %s "$2"
                shift 2
                ;;
            --ui) ui=ON; shift ;;
            --no-rpc) rpc=OFF; shift ;;
            --) shift; break ;;
            --dry-run) dry_run=true; shift ;;
            -h | --help) usage; exit ;;
            *) die "unknown option $1 (see --help)" ;;
        esac
    done
    extra_flags=("$@")
    check_extra_flags "$@"
    jobs=${jobs:-$(getconf _NPROCESSORS_ONLN)}
    prefix=$(absolute "$prefix")
    [[ $jobs =~ ^[1-9][0-9]*$ ]] || die "--jobs must be a whole number above 0, not $jobs"
    [[ $backend =~ ^(auto|cuda|rocm|vulkan|metal|cpu)$ ]] ||
        die "--backend must be auto, cuda, rocm, vulkan, metal or cpu, not $backend"
    [[ -z $source || -z $ref ]] || die "give --source or --ref, not both"
    [[ -z $source || -f $source/CMakeLists.txt ]] || die "$source is not a source tree: it has no CMakeLists.txt"
}

# Only programs are installed, so one that needed libraries from the build's folder would not outlast the script.
check_extra_flags() {
    local shared='(BUILD_SHARED_LIBS|GGML_BACKEND_DL)(:BOOL)?=([Oo][Nn]|[TtYy1])'
    [[ ! $* =~ $shared ]] || die "${BASH_REMATCH[1]} can't be turned on: only single-file programs are installed"
    [[ ! $* =~ GGML_RPC(:BOOL)?=([Oo][Ff]|[FfNn0]) ]] || rpc=OFF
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

find_hipconfig() { command -v hipconfig || command -v "${ROCM_PATH:-/opt/rocm}/bin/hipconfig" || true; }
has_glslc() { has glslc || [[ -n ${VULKAN_SDK:-} && -x $VULKAN_SDK/bin/glslc ]]; }

# Whether a GPU has this PCI vendor id. Only those that can compute have a render node.
has_gpu_of() { grep -qsx "$1" "${SYSFS_PATH:-/sys}"/class/drm/renderD*/device/vendor; }

detect_backend() {
    if [[ $system == Darwin && $(uname -m) == arm64 ]]; then
        echo metal
    elif nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null; then
        echo cuda
    elif has_gpu_of $AMD && [[ -n $(find_hipconfig) ]]; then
        echo rocm
    elif ! has_gpu_of $AMD && ! has_gpu_of $INTEL; then
        echo cpu
    elif has_glslc; then
        echo vulkan
    else
        # Most processors include a small GPU, so its going unused is no reason to stop.
        say "warning: the GPU will be unused, as Vulkan's glslc is missing. $VULKAN_TOOLS"
        echo cpu
    fi
}

choose_flags() {
    flags=(
        -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
        -DGGML_NATIVE=ON "-DGGML_RPC=$rpc" "-DLLAMA_BUILD_UI=$ui" "-DLLAMA_USE_PREBUILT_UI=$ui"
        # Older builds need libcurl unless told otherwise, and Warmslot does its own downloading.
        -DLLAMA_CURL=OFF --no-warn-unused-cli
    )
    if has ninja; then flags+=(-G Ninja); fi
    case $backend in
        cpu) flags+=(-DGGML_METAL=OFF) ;;
        cuda) add_cuda_flags ;;
        rocm) add_rocm_flags ;;
        vulkan)
            has_glslc || die "missing glslc. Set VULKAN_SDK, or install the tools. $VULKAN_TOOLS"
            flags+=(-DGGML_VULKAN=ON -DGGML_METAL=OFF)
            ;;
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
    check_cuda_architectures "$nvcc" "$architectures"
    say "CUDA toolkit: $nvcc; GPU architectures: $architectures"
    flags+=(-DGGML_CUDA=ON "-DCMAKE_CUDA_COMPILER=$nvcc" "-DCMAKE_CUDA_ARCHITECTURES=$architectures")
}

check_cuda_architectures() {
    local architecture
    [[ $("$1" --version) =~ release\ ([0-9]+) ]] && ((BASH_REMATCH[1] >= 13)) || return 0
    for architecture in ${2//;/ }; do
        if [[ $architecture =~ ^[0-9]+ ]] && ((BASH_REMATCH[0] < 75)); then
            die "CUDA 13 and later can't build for architecture $architecture: they begin at 75." \
                "Set CUDACXX to the nvcc of CUDA 12, or pass --backend vulkan"
        fi
    done
}

add_rocm_flags() {
    local hipconfig
    hipconfig=$(find_hipconfig)
    [[ -n $hipconfig ]] || die "missing hipconfig. Install ROCm or set ROCM_PATH, or pass --backend vulkan"
    HIPCXX=${HIPCXX:-$("$hipconfig" -l)/clang}
    HIP_PATH=${HIP_PATH:-$("$hipconfig" -R)}
    export HIPCXX HIP_PATH
    say "ROCm: $HIP_PATH; GPU architectures: ${GPU_TARGETS:-those present}"
    # Unless told otherwise, the static HIP library is not position independent, and the program can't be linked.
    flags+=(-DGGML_HIP=ON -DCMAKE_POSITION_INDEPENDENT_CODE=ON ${GPU_TARGETS:+"-DGPU_TARGETS=$GPU_TARGETS"})
}

fetch_source() {
    ref=${ref:-$TESTED_REF} source=$work/source
    # llama.cpp counts commits for its build number. Unless the tag gives it, they are all fetched, without their files.
    local extent=--filter=tree:0
    if [[ $ref =~ ^b[0-9]+$ ]]; then
        extent=--depth=1
        flags+=("-DLLAMA_BUILD_NUMBER=${ref#b}")
    elif [[ $ref =~ ^v[0-9]+\.[0-9]+\.[0-9]+$ ]]; then
        flags+=(-DLLAMA_BUILD_IS_DEV=OFF)
    fi
    run git init --quiet "$source"
    run git -C "$source" remote add origin "$REPOSITORY"
    run git -C "$source" fetch --no-tags "$extent" origin "$ref" ||
        die "could not fetch $ref from $REPOSITORY. With a copy of the source, pass --source DIR"
    run git -C "$source" checkout --quiet FETCH_HEAD
}

# Older sources give the program no prefix.
rpc_target() {
    if grep -qs 'TARGET rpc-server' "$source/tools/rpc/CMakeLists.txt"; then
        echo rpc-server
    else
        echo ggml-rpc-server
    fi
}

# A CUDA build starts only with the driver's libcuda.so.1, which `docker build` lacks.
# There it was linked against the toolkit's stub, which is enough to print a version.
runs_on_stub() {
    local stub
    stub=$(grep -s '^CUDA_cuda_driver_LIBRARY:.*/stubs/' "$work/build/CMakeCache.txt") || return
    say "Trying again with the CUDA toolkit's stand-in for NVIDIA's driver"
    mkdir "$work/stub" && cp "${stub#*=}" "$work/stub/libcuda.so.1" &&
        LD_LIBRARY_PATH=$work/stub${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} "$1" --version
}

build_and_install() {
    local built=$work/build/bin/llama-server targets=(llama-server)
    [[ $rpc == OFF ]] || targets+=("$(rpc_target)")
    # To macOS's bash, an empty array is unset.
    run cmake -S "$source" -B "$work/build" "${flags[@]}" ${extra_flags[@]+"${extra_flags[@]}"} ||
        die "CMake could not configure the build"
    run cmake --build "$work/build" --config Release --target "${targets[@]}" --parallel "$jobs" ||
        die "the build failed. If a compiler was killed for lack of memory, lower --jobs"
    run "$built" --version || runs_on_stub "$built" || die "the new llama-server does not run, so it was not installed"
    run mkdir -p "$prefix/bin"
    [[ $rpc == OFF ]] || run mv -f "$work/build/bin/${targets[1]}" "$prefix/bin/rpc-server"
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
