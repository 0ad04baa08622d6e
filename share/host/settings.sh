# shellcheck shell=bash
# The few settings that are needed before there is an image to run Python in.

die() {
    echo "lucebox: $*" >&2
    exit 1
}

# absolute PATH FOLDER
absolute() {
    case $1 in
    /*) echo "$1" ;;
    \~ | \~/*) echo "$HOME${1:1}" ;;
    *) echo "$2/$1" ;;
    esac
}

home=$(absolute "${LUCEBOX_HOME:-$HOME/.lucebox}" "$PWD")
config=$home/config.toml

# setting NAME DEFAULT: from the environment, else config.toml.
setting() {
    local variable line value=
    variable=LUCEBOX_$(tr '[:lower:]' '[:upper:]' <<<"$1")
    line=$(grep -iE "^[[:space:]]*([a-z]+\.)?$1[[:space:]]*=" "$config" 2>/dev/null || true)
    if [[ $line =~ =[[:space:]]*(\"([^\"]*)\"|\'([^\']*)\'|([^[:space:]#]+)) ]]; then
        value=${BASH_REMATCH[2]}${BASH_REMATCH[3]}${BASH_REMATCH[4]}
    fi
    echo "${!variable:-${value:-$2}}"
}

word_setting() { setting "$@" | tr '[:upper:]' '[:lower:]'; }
