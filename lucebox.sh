#!/usr/bin/env bash
# Runs `lucebox` with these arguments: in .venv, which it keeps up to date, or in Docker.
set -euo pipefail

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")" && pwd)
venv=$root/.venv
log=$venv/setup.log

# shellcheck source=share/host/settings.sh
source "$root/share/host/settings.sh"

# Without this, bash goes on after a child that handles Ctrl-C. A subshell needs its own call.
exit_on_interrupt() {
    trap 'exit 130' INT
}

# The install is editable, so only the checkout's path and the inputs of the build can outdate it.
fingerprint() (
    cd "$root"
    { pwd && find pyproject.toml CMakeLists.txt engine_c share -type f -exec cksum {} + | sort; } | cksum
)

is_current() {
    [[ -x $venv/bin/python && $(cat "$venv/fingerprint" 2>/dev/null) == "$(fingerprint)" ]]
}

find_python() {
    local name
    for name in python3 python3.{14,13,12,11}; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    die "Python 3.11 or newer is needed, and none is on the PATH"
}

# Two launchers at once would spoil each other's install. The lock ends with the subshell.
lock_venv() {
    exec 9>"$venv/setup.lock"
    if command -v flock >/dev/null; then flock 9; fi
}

# install_project [EXTRAS]
install_project() {
    CMAKE_BUILD_PARALLEL_LEVEL=$(getconf _NPROCESSORS_ONLN) \
        "$venv/bin/python" -m pip install --editable "$root${1:-}" >"$log" 2>&1
}

set_up() {
    local python compiler=${CC:-cc} built_from
    exit_on_interrupt
    python=$(find_python)
    command -v "${compiler%% *}" >/dev/null ||
        die "the C compiler '$compiler' was not found; install one (Debian, Ubuntu: sudo apt install build-essential)"
    mkdir -p "$venv" 2>/dev/null || die "cannot create $venv"

    lock_venv
    if is_current; then return; fi

    echo "lucebox: installing dependencies and building the engine (a minute or two)" >&2
    built_from=$(fingerprint)
    "$venv/bin/python" -m pip --version >/dev/null 2>&1 || "$python" -m venv "$venv" >"$log" 2>&1 ||
        die "cannot create a virtual environment (Debian, Ubuntu: sudo apt install python3-venv); see $log"
    install_project || die "the install failed; see $log"
    echo "$built_from" >"$venv/fingerprint"
}

# This rough check spares a host without a GPU from starting Python to ask.
may_have_gpu() {
    [[ -e /dev/nvidiactl || -e /dev/dxg || -n ${LUCEBOX_HOST_VRAM_GB:-}${LUCEBOX_HOST_GPU_NAME:-} ]] ||
        command -v nvidia-smi >/dev/null
}

# may_need_nvcc COMMAND ARG...: succeeds if the command may build the CUDA back end or check for it.
may_need_nvcc() {
    local device
    case ${1:-} in
    configure) device=${LUCEBOX_DEVICE:-auto} ;; # `configure` ignores the saved device.
    check | install | serve | run | bench | profile) device=$(lowercase_setting device auto) ;;
    *) return 1 ;;
    esac
    if [[ " $* " =~ \ --device[=\ ]([^ ]+) ]]; then device=${BASH_REMATCH[1]}; fi
    [[ ${device,,} != cpu && ! " $* " =~ \ (-h|--help)\  && -z ${LUCEBOX_CUDA_LIBRARY:-} ]]
}

# A failure is no reason to stop: the command says what the GPU lacks, and the CPU can serve.
install_cuda_extra() {
    exit_on_interrupt
    [[ $("$venv/bin/python" -P -m lucebox.host.extra 2>/dev/null) == cuda ]] || return 0
    lock_venv
    echo "lucebox: installing NVIDIA's compiler for your GPU (300 MB, once)" >&2
    install_project "[cuda]" || echo "lucebox: warning: that failed; see $log" >&2
}

# Python prints a traceback for a Ctrl-C while it starts, so that stays pending until lucebox can
# handle it. An old `env` cannot block signals, and any `env` takes a path with = for a variable.
exec_lucebox() {
    if [[ $venv != *=* ]] && env --block-signal=INT true 2>/dev/null; then
        exec env --block-signal=INT "$venv/bin/lucebox" "$@"
    fi
    exec "$venv/bin/lucebox" "$@"
}

exit_on_interrupt
# The text of a question may hold anything.
if [[ ${1:-} != run && ${1:-} != chat && " $* " =~ \ --runtime[=\ ]([a-z]+)\  ]]; then
    export LUCEBOX_RUNTIME=${BASH_REMATCH[1]}
fi
if [[ $(lowercase_setting runtime native) == docker ]]; then
    exec bash "$root/share/host/main.sh" "$root/lucebox.sh" -- "$@"
fi
is_current || (set_up)
if may_have_gpu && may_need_nvcc "$@"; then (install_cuda_extra); fi
LUCEBOX_LAUNCHER=$root/lucebox.sh exec_lucebox "$@"
