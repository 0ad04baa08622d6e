# shellcheck shell=bash disable=SC2154 # settings.sh sets the variables
# The settings that name paths, and what they mean as a flag, a variable or a key.

path_settings=(
    models cache_dir kv_cache_dir model draft prefill_drafter model_cards_dir chat_template_file
)

# path_kind NAME: nothing, for a setting that is no path.
path_kind() {
    case $1 in
    models | cache_dir | kv_cache_dir) echo writable ;;
    model | draft | prefill_drafter) echo checkpoint ;;
    model_cards_dir | chat_template_file) echo read-only ;;
    esac
}

# setting_of VARIABLE
setting_of() {
    local name
    for name in "${path_settings[@]}"; do
        if [[ $1 == "$(variable_for "$name")" ]]; then
            echo "$name"
            return
        fi
    done
    tr '[:upper:]' '[:lower:]' <<<"${1#LUCEBOX_}"
}

without_quant() {
    if [[ -e $1 ]]; then echo "$1"; else echo "${1%:*}"; fi
}

# checkpoint_folder NAME: where a relative checkpoint is sought when the current folder lacks it.
checkpoint_folder() {
    case $1 in
    model) path_setting models ;;
    draft) echo "$(path_setting models)/draft" ;;
    prefill_drafter) echo "$(path_setting models)/scorer" ;;
    esac
}

# anchored NAME VALUE: a flag's or a variable's value, made to mean the same in any folder.
anchored() {
    local path
    path=$(from_here "$2")
    if [[ $(path_kind "$1") != checkpoint ]]; then
        echo "$path"
    elif [[ -z $2 || $1:$2 == draft:none || ! -e $(without_quant "$path") ]]; then
        echo "$2" # an id, or a path in the models folder
    elif [[ $2 == [/~]* && $2 == "$(stored "$1")" ]]; then
        echo "$2" # spelt otherwise, it would count as another model than that of config.toml
    else
        echo "$path"
    fi
}

# stored_path NAME: a relative path starts from config.toml, unless it is a checkpoint's.
stored_path() {
    local value
    value=$(stored "$1")
    if [[ -z $value || $(path_kind "$1") == checkpoint ]]; then
        echo "$value"
    else
        absolute "$value" "$home"
    fi
}

# path_setting NAME: from the flag that read_words found, else the environment, else config.toml.
path_setting() {
    local flag=flag_$1 variable value
    variable=$(variable_for "$1")
    if [[ -n ${!flag:-} ]]; then
        value=${!flag}
    elif [[ -n $variable ]]; then
        value=$(anchored "$1" "${!variable}")
    else
        value=$(stored_path "$1")
    fi
    if [[ -z $value && $1 == models ]]; then
        value=$(from_here "${XDG_DATA_HOME:-$HOME/.local/share}")/lucebox/models
    fi
    echo "$value"
}

takes_value() {
    case $1 in
    -- | --help | --json | --ops | --overwrite | --no-*) return 1 ;;
    --ddtree | --raw-frontier | --collapse-tool-bursts) return 1 ;;
    --prefill-cascade | --prefill-router | --prefill-history) return 1 ;;
    esac
}

# add_value NAME VALUE [PREFIX]: appends to `words`, and notes a path for path_setting.
add_value() {
    local value=$2
    if [[ -n $(path_kind "$1") ]]; then
        value=$(anchored "$1" "$value")
        printf -v "flag_$1" %s "$value"
    fi
    words+=("${3:-}$value")
}

# read_words COMMAND WORD...: sets `words` to the same, with every path anchored.
read_words() {
    local name
    words=("$@")
    case $#:${1:-}:${2:-} in
    4:config:set)
        # It saves a checkpoint's whole path only if it finds the checkpoint.
        name=${3##*.}
        if [[ $(path_kind "${name//-/_}") == checkpoint ]]; then
            words=("${@:1:3}")
            add_value "${name//-/_}" "$4"
        fi
        ;;
    *:serve:* | *:configure:* | *:download-models:* | *:models:* | *:bench:*)
        words=("$1")
        read_flags "${@:2}"
        ;;
    esac
}

read_flags() {
    local flag name
    while (($#)); do
        flag=${1%%=*}
        name=${flag#--}
        name=${name//-/_}
        if [[ $1 != -* ]]; then
            add_value model "$1"
        elif [[ $1 == --*=* ]]; then
            add_value "$name" "${1#*=}" "$flag="
        elif (($# > 1)) && takes_value "$flag"; then
            words+=("$flag")
            add_value "$name" "$2"
            shift
        else
            words+=("$flag")
        fi
        shift
    done
}
