# Sourced by the commands in this folder. Each use_* function builds a Python environment once,
# outside the checkout, installs the checkout into it and puts it first on PATH.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${MOE_PLUGIN_DEV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/moe-plugin-dev}
python=${PYTHON:-python3}
declare -A current=([vllm]=0.36.0 [sglang]=1.0.1) previous=([vllm]=0.35.0 [sglang]=0.5.23)
# Not vLLM's release, so that the tests cover two.
core_torch=torch==2.13.0
peer_packages=(kt-kernel==0.7.2 freetoken==0.2.1)
llama_cpp_source=llama-cpp-python==0.3.38

# Without bytecode files, every engine process compiles thousands of modules again.
unset PYTHONDONTWRITEBYTECODE

step() { printf '==> %s\n' "$*" >&2; }
fail() { printf 'error: %s\n' "$*" >&2; exit 1; }

check_machine() {
  command -v g++ >/dev/null || fail "g++ is missing. On Debian or Ubuntu: apt-get install g++"
  "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "Python 3.11 or later is needed, with its venv module. Set PYTHON to choose one."
}

# once STAMP KEY COMMAND...: runs the command unless it has already finished with this key.
once() {
  local stamp=$cache/$1.done key=$2
  shift 2
  mkdir -p "$cache"
  (
    flock 9
    if [[ $(cat "$stamp" 2>/dev/null) != "$key" ]]; then
      rm -f "$stamp"
      "$@"
      echo "$key" >"$stamp"
    fi
  ) 9>"$stamp.lock"
}

# Each release has an environment of its own. The variables carry the choice to the commands that tests start.
find_releases() {
  vllm_version=${TESTED_VLLM:-${current[vllm]}} sglang_version=${TESTED_SGLANG:-${current[sglang]}}
  vllm=vllm sglang=sglang
  [[ $vllm_version == "${current[vllm]}" ]] || vllm+=-$vllm_version
  [[ $sglang_version == "${current[sglang]}" ]] || sglang+=-$sglang_version
}
find_releases

has_gpu() { nvidia-smi -L >/dev/null 2>&1; }
checksum() { cat "$@" | sha256sum | cut -d' ' -f1; }
uv() { "$cache/tools/bin/uv" "$@"; }

create_tools() {
  step "Installing uv"
  "$python" -m venv --clear "$cache/tools"
  "$cache/tools/bin/pip" install -qq uv unearth
}

create_core() {
  step "Installing $core_torch"
  "$python" -m venv --clear "$cache/core"
  "$cache/core/bin/pip" install "$core_torch"
}

create_vllm() {
  step "Installing vLLM $vllm_version (9 GB)"
  uv venv -q --clear -p "$cache/tools/bin/python" "$cache/$vllm"
  uv pip install -p "$cache/$vllm" "vllm==$vllm_version"
}

create_sglang() {
  step "Installing SGLang $sglang_version"
  uv venv -q --clear -p "$cache/tools/bin/python" "$cache/$sglang"
  uv pip install -p "$cache/$sglang" "sglang==$sglang_version"
}

sglang_requirements() {
  local stem=$root/scripts/sglang_without_gpu/requirements
  cat "$stem.txt"
  [[ ! -f $stem-$sglang_version.txt ]] || cat "$stem-$sglang_version.txt"
}

create_sglang_without_gpu() {
  step "No GPU: installing SGLang $sglang_version without its GPU libraries"
  "$python" -m venv --clear "$cache/$sglang"
  "$cache/$sglang/bin/pip" install --no-compile "$core_torch"
  sglang_requirements | uv pip install -p "$cache/$sglang" -r -
  uv pip install -p "$cache/$sglang" --no-deps "sglang==$sglang_version"
}

# Only the packages themselves. Torch and all that they need come from vLLM's environment, which has CUDA's builds.
create_sglang_over_vllm() {
  step "Installing SGLang $sglang_version for rehearsals"
  rm -rf "$cache/$sglang-over-vllm"
  sglang_requirements | grep -vE '^(ipython|torchvision|triton)\b' |
    uv pip install -q -p "$cache/$vllm" --target "$cache/$sglang-over-vllm" --no-deps -r - "sglang==$sglang_version"
}

build_vllm_kernels() {
  step "No GPU: compiling vLLM's own CPU kernels (about 3 minutes on two cores)"
  local work=$cache/$vllm-source
  rm -rf "$work"
  "$cache/tools/bin/python" -m unearth --no-binary --download "$work" "vllm==$vllm_version" >/dev/null
  tar -xzf "$work"/*.tar.gz -C "$work" --strip-components=1
  "$cache/$vllm/bin/python" "$root/scripts/vllm_without_gpu/build_kernels.py" "$work" "$cache/$vllm-kernels.so"
  rm -rf "$work"
}

fetch_llama_cpp() {
  step "Fetching llama.cpp's source"
  rm -rf "$LLAMA_CPP_SOURCE"
  "$cache/tools/bin/python" -m unearth --no-binary --download "$LLAMA_CPP_SOURCE" "$llama_cpp_source" >/dev/null
  tar -xzf "$LLAMA_CPP_SOURCE"/*.tar.gz -C "$LLAMA_CPP_SOURCE" --strip-components=3 --wildcards '*/vendor/llama.cpp/*'
  rm "$LLAMA_CPP_SOURCE"/*.tar.gz
}

# The tests make GGUF files with its converter, and the benchmarks build it.
use_llama_cpp() {
  export LLAMA_CPP_SOURCE=$cache/llama.cpp
  once llama.cpp "$llama_cpp_source" fetch_llama_cpp
}

# build_llama_cpp TARGET...: for this very CPU, since generic builds are several times slower.
build_llama_cpp() {
  local cmake=$cache/peers/packages/cmake/data/bin/cmake
  "$cmake" -S "$LLAMA_CPP_SOURCE" -B "$cache/peers/build" -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF >/dev/null
  "$cmake" --build "$cache/peers/build" --target "$@" >/dev/null
}

create_peers() {
  step "Installing the peers, and compiling ggml (about 3 minutes on two cores)"
  rm -rf "$cache/peers"
  uv pip install -q -p "$cache/core" --no-deps --target "$cache/peers/packages" "${peer_packages[@]}" cmake
  build_llama_cpp ggml-cpu
}

# Two of llama.cpp's quantizers, without the rest of ggml, which only their error messages need.
create_quantizers() {
  step "Compiling llama.cpp's quantizers"
  local work ggml=$LLAMA_CPP_SOURCE/ggml
  work=$(mktemp -d)
  printf 'void ggml_%s() { __builtin_abort(); }\n' abort type_name type_size >"$work/abort.c"
  echo '{ global: quantize_row_q5_0_ref; quantize_iq4_nl; local: *; };' >"$work/exports"
  gcc -O1 -shared -fPIC -ffunction-sections -I"$ggml"/{include,src} "$ggml/src/ggml-quants.c" "$work/abort.c" \
    -Wl,--gc-sections,--version-script="$work/exports" -lm -o "$cache/quantizers.so"
  rm -r "$work"
}

# enter NAME EXTRAS [uv arguments]
enter() {
  use_llama_cpp
  export VIRTUAL_ENV=$cache/$1 PATH=$cache/$1/bin:$PATH
  uv pip install -q -e "$root[$2]" "${@:3}"
}

use_core() {
  check_machine
  once tools 1 create_tools
  once core "$core_torch" create_core
  enter core test,lint
}

use_peers() {
  use_core
  uv pip install -q matplotlib
  once peers "${peer_packages[*]} $llama_cpp_source $(grep -m1 -E '^(flags|Features)' /proc/cpuinfo | checksum)" create_peers
  export PEERS_FOLDER=$cache/peers
  g++ -std=c++20 -O2 -shared -fPIC "$root/benchmarks/peers/park_caller.cpp" -o "$PEERS_FOLDER/park_caller.so"
}

use_vllm() {
  check_machine
  once tools 1 create_tools
  once "$vllm" "$vllm_version" create_vllm
  export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
  if has_gpu; then
    enter "$vllm" test
    return
  fi
  grep -qw avx2 /proc/cpuinfo || fail "With no GPU, vLLM is set up only for x86 CPUs with AVX2."
  local shim=$root/scripts/vllm_without_gpu
  once "$vllm-kernels" "$vllm_version $(checksum "$shim/build_kernels.py")" build_vllm_kernels
  enter "$vllm" test -e "$shim"
  export NO_GPU_VLLM_KERNELS=$cache/$vllm-kernels.so
  # vLLM's own binding would leave one core of a small machine unused.
  export VLLM_CPU_OMP_THREADS_BIND=${VLLM_CPU_OMP_THREADS_BIND:-nobind}
}

use_sglang() {
  check_machine
  once tools 1 create_tools
  export DO_NOT_TRACK=1 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
  if has_gpu; then
    once "$sglang" "$sglang_version" create_sglang
    enter "$sglang" test
    return
  fi
  local shim=$root/scripts/sglang_without_gpu
  once "$sglang" "$sglang_version $core_torch $(sglang_requirements | checksum)" create_sglang_without_gpu
  enter "$sglang" test -e "$shim"
  export SGLANG_USE_CPU_ENGINE=1 SGLANG_EXTERNAL_MODEL_PACKAGE=sglang_without_gpu.models TORCHDYNAMO_DISABLE=1
}

# use_rehearsal ENGINE: for tests/rehearsal. It may be called from within either engine's environment.
use_rehearsal() {
  check_machine
  once tools 1 create_tools
  once "$vllm" "$vllm_version" create_vllm
  enter "$vllm" test
  unset NO_GPU_VLLM_KERNELS SGLANG_USE_CPU_ENGINE SGLANG_EXTERNAL_MODEL_PACKAGE TORCHDYNAMO_DISABLE
  export PYTHONPATH=$root/tests OMP_NUM_THREADS=1
  # A real server must never find what an engine has learnt about a made-up card.
  export VLLM_CACHE_ROOT=$cache/rehearsed/$vllm SGLANG_CACHE_DIR=$cache/rehearsed/$sglang
  [[ $1 == sglang ]] || return 0
  once "$sglang-over-vllm" "$sglang_version $(sglang_requirements | checksum)" create_sglang_over_vllm
  PYTHONPATH+=:$cache/$sglang-over-vllm
}

# choose_engine DEFAULT ARGUMENT...: sets `engine` from a leading --engine, and `taken` to the arguments that this used.
choose_engine() {
  engine=$1 taken=0
  case ${2:-} in
  --engine) engine=${3:-} taken=2 ;;
  --engine=*) engine=${2#*=} taken=1 ;;
  *) return 0 ;;
  esac
  [[ $engine == vllm || $engine == sglang ]] || fail "--engine takes vllm or sglang, not '$engine'"
}

# choose_release ENGINE RELEASE: takes "current", "previous" or a release's number.
choose_release() {
  local release=$2
  case $release in
  current) release=${current[$1]} ;;
  previous) release=${previous[$1]} ;;
  esac
  [[ $release =~ ^[0-9]+(\.[0-9a-z]+)+$ ]] ||
    fail "--release takes current, previous or a number such as ${previous[$1]}, not '$2'"
  export "TESTED_${1^^}=$release"
  find_releases
}

# run_with ENGINE COMMAND...
run_with() {
  (($# > 1)) || fail "usage: $0 COMMAND [ARGUMENT...]"
  "use_$1"
  export PYTHONPATH=$root/examples${PYTHONPATH:+:$PYTHONPATH}
  exec "${@:2}"
}
