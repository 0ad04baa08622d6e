# shellcheck shell=bash disable=SC2154 # main.sh sets the variables
# What a container gets of this shell: its paths, variables and GPUs, as options in the array `run`.

is_variable_set() { [[ $variables_set == *" $1 "* ]]; }

# set_variable NAME VALUE: on the command line, so never for a secret. The first value stays.
set_variable() {
    if is_variable_set "$1"; then return; fi
    run+=(--env "$1=$2")
    variables_set+=" $1 "
}

# pass_variables NETWORK: by name, which keeps secrets out of process lists.
pass_variables() {
    local name loopback='(^|[/@])(localhost|127\.[0-9.]+|\[::1\])(:[0-9]+)?/?$'
    for name in $(compgen -e); do
        if is_variable_set "$name" || [[ $name == LUCEBOX_LAUNCHER ]]; then continue; fi
        if is_proxy_variable "$name"; then
            # A bridged container has a loopback of its own, where no proxy listens.
            if [[ $1 == host || ! ${!name} =~ $loopback ]]; then run+=(--env "$name"); fi
        elif is_lucebox_variable "$name" || is_shared_variable "$name"; then
            run+=(--env "$name")
        fi
    done
}

# mount_as VARIABLE PATH [DEPTH]: read-only, if it exists, with the variable to find it by.
mount_as() {
    if [[ -r $2 ]]; then
        mount "$2" ro "${3:-0}"
        set_variable "$1" "$2"
    fi
}

mount_environment() {
    local name
    # The links in a repository stay within the cache, but a whole repository may be a link.
    mount_as HF_HUB_CACHE "$(hub_cache)" 1
    mount_as HF_TOKEN_PATH "$(hub_token_file)"
    # The HTTP client reads the folder only when there is no file.
    if [[ -n ${SSL_CERT_FILE:-} ]]; then
        mount_as SSL_CERT_FILE "$(from_here "$SSL_CERT_FILE")"
    elif [[ -n ${SSL_CERT_DIR:-} ]]; then
        mount_as SSL_CERT_DIR "$(from_here "$SSL_CERT_DIR")" 1
    fi
    for name in LUCEBOX_CUDA_LIBRARY LUCEBOX_ENGINE_LIBRARY; do
        if [[ -n ${!name:-} ]]; then mount_as "$name" "$(from_here "${!name}")"; fi
    done
}

# mount_checkpoint NAME VALUE: every file that lucebox/checkpoint/locate.py would open.
mount_checkpoint() {
    local path part
    case $2 in
    /* | \~*) path=$(absolute "$2" /) ;;
    ../*) path=$(checkpoint_folder "$1")/$2 ;;
    *) return ;; # an id, or a path in the models folder, where a download may have to write
    esac
    path=$(without_quant "$path")
    if [[ -d $path ]]; then
        mount "$path" ro 2
    elif [[ -f $path && ($path == *.safetensors || $path == */config.json) ]]; then
        mount "$(dirname "$path")" ro 2
    elif [[ $path =~ ^(.*)-[0-9]{5}-of-([0-9]{5})\.gguf$ ]]; then
        for part in "${BASH_REMATCH[1]}"-?????-of-"${BASH_REMATCH[2]}".gguf; do
            mount "$part" ro
        done
    else
        mount "$path" ro
    fi
}

# mount_settings COMMAND
mount_settings() {
    local name path variable models cache_dir
    models=$(path_setting models)
    cache_dir=$(path_setting cache_dir)
    # The image has values of its own for these two, which would beat config.toml.
    set_variable LUCEBOX_MODELS "$models"
    set_variable LUCEBOX_CACHE_DIR "${cache_dir:-$models/.lucebox/cache}"
    for name in "${path_settings[@]}"; do
        path=$(path_setting "$name")
        if [[ -z $path ]]; then continue; fi
        case $(path_kind "$name") in
        checkpoint) mount_checkpoint "$name" "$path" ;;
        read-only) mount "$path" ro 1 ;;
        writable)
            # `config` must run even when a folder cannot be made, as it is what mends that.
            if [[ $1 != config ]]; then make_folder "$name" "$path"; fi
            mount "$path" rw
            ;;
        esac
        variable=$(variable_for "$name")
        if [[ -n $variable ]]; then
            set_variable "$variable" "$(anchored "$name" "${!variable}")"
        fi
    done
    mount "$models" rw 5 # its links too, as deep as draft/owner/name/quant/file
}

# make_folder NAME PATH: before Docker does, which would make it for root.
make_folder() {
    local error
    error=$(mkdir -p "$2" 2>&1) || die "cannot make the folder $2 for $1: ${error##*: }"
}

request_gpus() {
    local toolkit=${LUCEBOX_HOST_HAS_CTK:-$(bash "$scripts/facts.sh" | sed -n 's/^HAS_CTK=//p')}
    if [[ $toolkit == cdi ]]; then
        run+=(--device nvidia.com/gpu=all)
    else
        run+=(--gpus all)
    fi
}

# start_run_line COMMAND WORD...: starts the array `run`, and sets `words` to the command's words.
start_run_line() {
    run=(docker run --rm --init --pull never --user "$(id -u):$(id -g)")
    variables_set=
    if [[ $image == *:cuda ]]; then request_gpus; fi
    set_variable HOME "$HOME"
    set_variable LUCEBOX_HOME "$home"
    read_words "$@"
    mount_settings "${1:-}"
    mount_environment
}
