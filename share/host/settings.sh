# shellcheck shell=bash
# Reads the few settings that are needed before Python can run, as a Docker host need not have it.
# tests/host/test_docker.py holds this reader and its defaults to the Python ones.

die() {
    echo "lucebox: $*" >&2
    exit 1
}

warn() { echo "lucebox: warning: $*" >&2; }

# absolute_path PATH FOLDER: prints the path with ~ expanded, starting from FOLDER if it is relative.
absolute_path() {
    case $1 in
    /*) echo "$1" ;;
    \~ | \~/*) echo "$HOME${1:1}" ;;
    *) echo "$2/$1" ;;
    esac
}

# absolute_from_cwd PATH: prints the path without "..", so that it holds in any current folder.
absolute_from_cwd() {
    local path
    path=$(absolute_path "${1#./}" "$(pwd -P)")
    if [[ $path =~ ^(.*/\.\.)(/.*)?$ && -d ${BASH_REMATCH[1]} ]]; then
        path=$(cd -P "${BASH_REMATCH[1]}" && pwd)${BASH_REMATCH[2]}
    fi
    if [[ $path == //* ]]; then path=${path#/}; fi
    echo "$path"
}

home=$(absolute_path "${LUCEBOX_HOME:-$HOME/.lucebox}" "$PWD")
config=$home/config.toml

# config_value NAME: prints the setting's value in config.toml. A setting's name is unique, so the
# sections need no parsing. Multi-line strings and arrays are not read.
config_value() {
    local string='"([^"\\]|\\.)*"|'"'[^']*'" bare='[^][{}#,[:space:]]+'
    local equals='[[:space:]]*=[[:space:]]*' name=${1//_/[_-]} tokens pair value
    # Comments and strings are matched whole, so that nothing inside them is taken for a key.
    tokens="#.*|$string|($string|[[:alnum:]_-]+)$equals($string|$bare)"
    pair=$(LC_ALL=C grep -aoE "$tokens" "$config" 2>/dev/null |
        LC_ALL=C grep -aiE -m 1 "^($name|\"$name\"|'$name')$equals" || true)
    if [[ ! $pair =~ $equals(.*) ]]; then return; fi
    value=${BASH_REMATCH[1]}
    case $value in
    \"*\")
        value=${value:1:${#value}-2}
        printf '%b\n' "${value//\\\"/\"}" # %b expands TOML's other escapes.
        ;;
    \'*\') echo "${value:1:${#value}-2}" ;;
    *) echo "$value" ;;
    esac
}

# variable_for NAME: prints the name of the variable that sets the setting, if one does.
# Only the aliases of path settings are needed here.
variable_for() {
    local variable alias=
    case $1 in
    model) alias=DFLASH_TARGET ;;
    draft) alias=DFLASH_DRAFT ;;
    prefill_drafter) alias=DFLASH_PREFILL_DRAFTER ;;
    model_cards_dir) alias=DFLASH_MODEL_CARDS_DIR ;;
    esac
    for variable in "LUCEBOX_$(tr '[:lower:]' '[:upper:]' <<<"$1")" $alias; do
        if [[ -n ${!variable:-} ]]; then
            echo "$variable"
            return
        fi
    done
}

# setting NAME DEFAULT: prints the value from the environment, else from config.toml.
setting() {
    local variable value
    variable=$(variable_for "$1")
    if [[ -n $variable ]]; then value=${!variable}; else value=$(config_value "$1"); fi
    echo "${value:-$2}"
}

lowercase_setting() { setting "$@" | tr '[:upper:]' '[:lower:]'; }
