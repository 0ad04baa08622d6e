# shellcheck shell=bash
# The few settings that are needed before there is an image to run Python in.

die() {
    echo "lucebox: $*" >&2
    exit 1
}

warn() { echo "lucebox: warning: $*" >&2; }

# absolute PATH FOLDER
absolute() {
    case $1 in
    /*) echo "$1" ;;
    \~ | \~/*) echo "$HOME${1:1}" ;;
    *) echo "$2/$1" ;;
    esac
}

# from_here PATH: absolute and without "..", so that it no longer needs the current folder.
from_here() {
    local path
    path=$(absolute "${1#./}" "$(pwd -P)")
    if [[ $path =~ ^(.*/\.\.)(/.*)?$ && -d ${BASH_REMATCH[1]} ]]; then
        path=$(cd -P "${BASH_REMATCH[1]}" && pwd)${BASH_REMATCH[2]}
    fi
    if [[ $path == //* ]]; then path=${path#/}; fi
    echo "$path"
}

home=$(absolute "${LUCEBOX_HOME:-$HOME/.lucebox}" "$PWD")
config=$home/config.toml

# stored NAME: from config.toml, which may open with a byte order mark.
stored() {
    local key="(^|[[:space:].{,]|"$'\xef\xbb\xbf'")${1//_/[_-]}[[:space:]]*=" line
    # A key that follows a quote or a hash on its line is inside a string or a comment.
    line=$(LC_ALL=C grep -iE "^([^#\"']*|[^#]*\{[^#]*)$key" "$config" 2>/dev/null |
        LC_ALL=C grep -ioE "$key.*" | head -n 1 || true)
    if [[ $line =~ =[[:space:]]*(\"([^\"]*)\"|\'([^\']*)\'|([^[:space:]#,\}]+)) ]]; then
        echo "${BASH_REMATCH[2]}${BASH_REMATCH[3]}${BASH_REMATCH[4]}"
    fi
}

# variable_for NAME: the variable that sets it, if any. Of the aliases, only paths matter here.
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

# setting NAME DEFAULT: from the environment, else config.toml.
setting() {
    local variable value
    variable=$(variable_for "$1")
    if [[ -n $variable ]]; then value=${!variable}; else value=$(stored "$1"); fi
    echo "${value:-$2}"
}

word_setting() { setting "$@" | tr '[:upper:]' '[:lower:]'; }
