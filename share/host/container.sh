# shellcheck shell=bash disable=SC2154 # main.sh sets the variables
# Gives a container this shell's paths, variables and GPUs, as options in the array `run`.

is_variable_set() { [[ $variables_set == *" $1 "* ]]; }

# set_variable NAME VALUE: puts the value on the command line, so it must not be a secret.
# The first value of a variable wins.
set_variable() {
    if is_variable_set "$1"; then return; fi
    run+=(--env "$1=$2")
    variables_set+=" $1 "
}

# pass_variables NETWORK: passes them by name alone, which keeps secrets out of process lists.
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

# mount_as VARIABLE PATH [DEPTH]: mounts the path read-only if it exists, and sets the variable to it.
mount_as() {
    if [[ -r $2 ]]; then
        mount_path "$2" ro "${3:-0}"
        set_variable "$1" "$2"
    fi
}

mount_environment() {
    local name
    # The links in a repository stay within the cache, but a whole repository may be a link.
    mount_as HF_HUB_CACHE "$(hub_cache)" 1
    mount_as HF_TOKEN_PATH "$(hub_token_file)"
    if [[ -n ${OLLAMA_MODELS:-} ]]; then
        mount_as OLLAMA_MODELS "$(absolute_from_cwd "$OLLAMA_MODELS")" 2
    else
        mount_path "$HOME/.ollama/models" ro 2
        mount_path /usr/share/ollama/.ollama/models ro 2
    fi
    # The HTTP client reads the folder only when there is no file.
    if [[ -n ${SSL_CERT_FILE:-} ]]; then
        mount_as SSL_CERT_FILE "$(absolute_from_cwd "$SSL_CERT_FILE")"
    elif [[ -n ${SSL_CERT_DIR:-} ]]; then
        mount_as SSL_CERT_DIR "$(absolute_from_cwd "$SSL_CERT_DIR")" 1
    fi
    for name in LUCEBOX_CUDA_LIBRARY LUCEBOX_ENGINE_LIBRARY; do
        if [[ -n ${!name:-} ]]; then mount_as "$name" "$(absolute_from_cwd "${!name}")"; fi
    done
}

# mount_checkpoint NAME VALUE: mounts every file that lucebox/checkpoint/locate.py would open.
mount_checkpoint() {
    local path part
    case $2 in
    /* | \~*) path=$(absolute_path "$2" /) ;;
    ../*) path=$(checkpoint_folder "$1")/$2 ;;
    *) return ;; # An id or a relative path is in the models folder, which is mounted anyway.
    esac
    path=$(without_quant "$path")
    if [[ -d $path ]]; then
        mount_path "$path" ro 2
    elif [[ -f $path && ($path == *.safetensors || $path == */config.json) ]]; then
        mount_path "$(dirname "$path")" ro 2
    elif [[ $path == */blobs/sha256-* ]]; then
        # Ollama's manifest names the model, and points to another blob for its parameters.
        mount_path "$(dirname "$path")" ro 1
        mount_path "${path%/blobs/*}/manifests" ro
    elif [[ $path =~ ^(.*)-[0-9]{5}-of-([0-9]{5})\.gguf$ ]]; then
        for part in "${BASH_REMATCH[1]}"-?????-of-"${BASH_REMATCH[2]}".gguf; do
            mount_path "$part" ro
        done
    else
        mount_path "$path" ro
    fi
    if [[ $1 == model && -f $path && $path == *.gguf ]]; then mount_projectors "${path%/*}"; fi
}

# mount_projectors FOLDER: mounts the mmproj files that may belong to a model in the folder.
mount_projectors() {
    local file name='*[mM][mM][pP][rR][oO][jJ]*'
    # shellcheck disable=SC2231 # The name is a pattern.
    for file in {"$1"/{,*/},"${1%/*}"/}$name.gguf {"$1","${1%/*}"}/$name/*.gguf; do
        if [[ -f $file ]]; then mount_path "$file" ro; fi
    done
}

# mount_setting COMMAND NAME PATH
mount_setting() {
    if [[ -z $3 ]]; then return; fi
    case $(path_kind "$2") in
    checkpoint) mount_checkpoint "$2" "$3" ;;
    read-only) mount_path "$3" ro 1 ;;
    writable)
        # `config` must run even when a folder cannot be made, as it is how the user mends that.
        if [[ $1 != config ]]; then make_folder "$2" "$3"; fi
        mount_path "$3" rw
        ;;
    esac
}

# mount_settings COMMAND: mounts every path that a setting names.
mount_settings() {
    local name path variable models cache_dir
    models=$(path_setting models)
    cache_dir=$(path_setting cache_dir)
    # The image has values of its own for these two, which would override config.toml.
    set_variable LUCEBOX_MODELS "$models"
    set_variable LUCEBOX_CACHE_DIR "${cache_dir:-$models/.lucebox/cache}"
    for name in "${path_settings[@]}"; do
        mount_setting "$1" "$name" "$(path_setting "$name")"
        while IFS= read -r path; do
            mount_setting "$1" "$name" "$(path_in_config "$name" "$path")"
        done < <(table_values "$name")
        variable=$(variable_for "$name")
        if [[ -n $variable ]]; then
            set_variable "$variable" "$(anchor_path "$name" "${!variable}")"
        fi
    done
    mount_path "$models" rw 5 # Links are followed as deep as draft/owner/name/quant/file.
}

# make_folder NAME PATH: makes the folder first, because Docker would make it owned by root.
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

# start_run_line COMMAND ARG...: starts the array `run`, and sets `argv` to the command.
start_run_line() {
    run=(docker run --rm --init --pull never --user "$(id -u):$(id -g)")
    variables_set=
    if [[ $image == *:cuda ]]; then request_gpus; fi
    set_variable HOME "$HOME"
    set_variable LUCEBOX_HOME "$home"
    read_argv "$@"
    mount_settings "${1:-}"
    mount_environment
}
