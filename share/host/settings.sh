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

# config_lines sections|tables: prints the lines of config.toml that belong to the models' tables,
# or all the others.
config_lines() {
    local models="[\"']?[Mm][Oo][Dd][Ee][Ll][Ss][\"']?[[:space:]]*" line section='' part
    local header='^[[:space:]]*\[' table_header="^[[:space:]]*\[[[:space:]]*${models}[].]"
    local table_at_top="^[[:space:]]*$models(\.|=[[:space:]]*\{)" LC_ALL=C
    if [[ ! -f $config || ! -r $config ]]; then return; fi
    while IFS= read -r line || [[ -n $line ]]; do
        line=${line#$'\xef\xbb\xbf'}
        if [[ $line =~ $header ]]; then section=$line; fi
        part=sections
        if [[ $section =~ $table_header || (-z $section && $line =~ $table_at_top) ]]; then
            part=tables
        fi
        if [[ $part == "$1" ]]; then printf '%s\n' "$line"; fi
    done <"$config"
}

# config_values NAME sections|tables: prints each value that the setting has there. A setting's name
# is unique, so nothing more needs parsing. Multi-line strings and arrays are not read.
config_values() {
    local string='"([^"\\]|\\.)*"|'"'[^']*'" bare='[^][{}#,[:space:]]+'
    local equals='[[:space:]]*=[[:space:]]*' name=${1//_/[_-]} tokens pair
    # Comments and strings are matched whole, so that nothing inside them is taken for a key.
    tokens="#.*|$string|($string|[[:alnum:]_-]+)$equals($string|$bare)"
    while IFS= read -r pair; do
        if [[ $pair =~ $equals(.*) ]]; then unquoted "${BASH_REMATCH[1]}"; fi
    done < <(config_lines "$2" | LC_ALL=C grep -aoE "$tokens" |
        LC_ALL=C grep -aiE "^($name|\"$name\"|'$name')$equals")
}

unquoted() {
    local text
    case $1 in
    \"*\")
        text=${1:1:${#1}-2}
        printf '%b\n' "${text//\\\"/\"}" # %b expands TOML's other escapes.
        ;;
    \'*\') echo "${1:1:${#1}-2}" ;;
    *) echo "$1" ;;
    esac
}

# config_value NAME: prints the daemon's value of the setting in config.toml, never one model's.
config_value() {
    local values
    values=$(config_values "$1" sections)
    if [[ -n $values ]]; then printf '%s\n' "${values%%$'\n'*}"; fi
}

# table_values NAME: prints the setting's value in each model's table that holds it.
table_values() { config_values "$1" tables; }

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
