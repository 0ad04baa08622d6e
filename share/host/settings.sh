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

# setting NAME DEFAULT: from the environment, else config.toml.
setting() {
    local variable value
    variable=LUCEBOX_$(tr '[:lower:]' '[:upper:]' <<<"$1") value=$(stored "$1")
    echo "${!variable:-${value:-$2}}"
}

# path_setting NAME DEFAULT: a relative path in config.toml starts from that file.
path_setting() {
    local value
    value=$(setting "$@")
    if [[ $value == "$(stored "$1")" ]]; then set -- "$home"; else set -- "$PWD"; fi
    if [[ -n $value ]]; then absolute "$value" "$1"; fi
}

word_setting() { setting "$@" | tr '[:upper:]' '[:lower:]'; }
