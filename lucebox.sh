#!/usr/bin/env bash
# Passes every word on to `lucebox`: in .venv, which it keeps in step with the sources, or in Docker.
set -euo pipefail

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")" && pwd)
venv=$root/.venv
log=$venv/setup.log

# shellcheck source=share/host/settings.sh
source "$root/share/host/settings.sh"

# The install is editable, so only what is compiled, copied or resolved counts, and where it lies.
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

set_up() {
    local python compiler=${CC:-cc} wanted
    python=$(find_python)
    command -v "${compiler%% *}" >/dev/null ||
        die "the C compiler '$compiler' was not found; install one (Debian, Ubuntu: sudo apt install build-essential)"
    mkdir -p "$venv" 2>/dev/null || die "cannot create $venv"

    # Two launchers at once would spoil each other's install.
    exec 9>"$venv/setup.lock"
    if command -v flock >/dev/null; then flock 9; fi
    if is_current; then return; fi

    echo "lucebox: installing dependencies and building the engine (a minute or two)" >&2
    wanted=$(fingerprint)
    "$venv/bin/python" -m pip --version >/dev/null 2>&1 || "$python" -m venv "$venv" >"$log" 2>&1 ||
        die "cannot create a virtual environment (Debian, Ubuntu: sudo apt install python3-venv); see $log"
    CMAKE_BUILD_PARALLEL_LEVEL=$(getconf _NPROCESSORS_ONLN) \
        "$venv/bin/python" -m pip install --editable "$root" >"$log" 2>&1 ||
        die "the install failed; see $log"
    echo "$wanted" >"$venv/fingerprint"
}

if [[ " $* " =~ \ --runtime[=\ ]([a-z]+)\  ]]; then export LUCEBOX_RUNTIME=${BASH_REMATCH[1]}; fi
if [[ $(word_setting runtime native) == docker ]]; then
    exec bash "$root/share/host/main.sh" "$root/lucebox.sh" -- "$@"
fi
is_current || (set_up)
LUCEBOX_LAUNCHER=$root/lucebox.sh exec "$venv/bin/lucebox" "$@"
