# shellcheck shell=bash disable=SC2154 # settings.sh sets the variables
# The settings that name paths, and what they mean as a flag, a variable or a key.

path_settings=(
    models cache_dir kv_cache_dir model mmproj draft prefill_drafter model_cards_dir
    chat_template_file
)

# path_kind NAME: prints how the setting's path is mounted, or nothing if it is no path.
path_kind() {
    case $1 in
    models | cache_dir | kv_cache_dir) echo writable ;;
    model | mmproj | draft | prefill_drafter) echo checkpoint ;;
    model_cards_dir | chat_template_file) echo read-only ;;
    esac
}

# setting_of VARIABLE: prints the name of the setting that the variable sets.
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

# checkpoint_folder NAME: prints where a relative checkpoint lies if not in the current folder.
checkpoint_folder() {
    case $1 in
    model | mmproj) path_setting models ;;
    draft) echo "$(path_setting models)/draft" ;;
    prefill_drafter) echo "$(path_setting models)/scorer" ;;
    esac
}

# anchor_path NAME VALUE: prints a flag's or a variable's value in a form that holds in any folder.
anchor_path() {
    local path
    path=$(absolute_from_cwd "$2")
    if [[ $(path_kind "$1") != checkpoint ]]; then
        echo "$path"
    elif [[ -z $2 || $1:$2 =~ ^(draft:none|mmproj:(auto|none))$ || ! -e $(without_quant "$path") ]]; then
        echo "$2" # This is an id, or a path in the models folder.
    elif [[ $2 == [/~]* && $2 == "$(config_value "$1")" ]]; then
        echo "$2" # Another spelling would count as a different model from that of config.toml.
    else
        echo "$path"
    fi
}

# path_in_config NAME VALUE: a relative path starts from config.toml, unless it is a checkpoint's.
path_in_config() {
    if [[ -z $2 || $(path_kind "$1") == checkpoint ]]; then
        echo "$2"
    else
        absolute_path "$2" "$home"
    fi
}

config_path_value() { path_in_config "$1" "$(config_value "$1")"; }

# path_setting NAME: prints the path from the command line, else the environment, else config.toml.
path_setting() {
    local flag=flag_$1 variable value
    variable=$(variable_for "$1")
    if [[ -n ${!flag:-} ]]; then
        value=${!flag}
    elif [[ -n $variable ]]; then
        value=$(anchor_path "$1" "${!variable}")
    else
        value=$(config_path_value "$1")
    fi
    if [[ -z $value && $1 == models ]]; then
        value=$(absolute_from_cwd "${XDG_DATA_HOME:-$HOME/.local/share}")/lucebox/models
    fi
    echo "$value"
}

# takes_value FLAG: succeeds unless the flag is a switch.
takes_value() {
    case $1 in
    -- | -h | --help | --json | --ops | --overwrite | --temporary | --no-*) return 1 ;;
    --on-demand | --ddtree | --raw-frontier | --collapse-tool-bursts | --stream-tool-calls) return 1 ;;
    --prefill-cascade | --prefill-router | --prefill-history) return 1 ;;
    esac
}

# add_value NAME VALUE [PREFIX]: appends to `argv`, and notes a path for path_setting.
add_value() {
    local value=$2
    if [[ -n $(path_kind "$1") ]]; then
        value=$(anchor_path "$1" "$value")
        printf -v "flag_$1" %s "$value"
    fi
    argv+=("${3:-}$value")
}

# read_argv COMMAND ARG...: sets `argv` to the command, with every path anchored.
read_argv() {
    case ${1:-}:${2:-} in
    config:set)
        argv=(config set)
        read_flags config "${@:3}"
        ;;
    serve:* | check:* | configure:* | bench:* | download-models:* | models:* | pull:* | run:* | ls:* | list:* | rm:*)
        argv=("$1")
        read_flags "$@"
        ;;
    *) argv=("$@") ;;
    esac
}

# setting_of_word COMMAND WORD...: prints the setting that the last of the words gives, if any.
# These are the arguments so far that are no flags.
setting_of_word() {
    local name
    case $1:$# in
    config:3)
        # `config set` saves a checkpoint's absolute path only if it finds the checkpoint.
        name=${2##*.}
        name=${name//-/_}
        if [[ $(path_kind "$name") == checkpoint ]]; then echo "$name"; fi
        ;;
    run:2) echo model ;;
    config:* | run:* | rm:*) ;;
    *) echo model ;;
    esac
}

# read_flags COMMAND ARG...
read_flags() {
    local flag name command=$1 words=()
    shift
    while (($#)); do
        flag=${1%%=*}
        name=${flag#--}
        name=${name//-/_}
        if [[ $command == config ]]; then name=; fi # Its --model names a table.
        if [[ $1 != -* ]]; then
            words+=("$1")
            add_value "$(setting_of_word "$command" "${words[@]}")" "$1"
        elif [[ $1 == --*=* ]]; then
            add_value "$name" "${1#*=}" "$flag="
        elif (($# > 1)) && takes_value "$flag"; then
            argv+=("$flag")
            add_value "$name" "$2"
            shift
        else
            argv+=("$flag")
        fi
        shift
    done
}
