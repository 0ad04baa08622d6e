# shellcheck shell=bash
# The variables of the user's shell that the service and the container need too.

is_lucebox_variable() { [[ $1 == LUCEBOX_* || $1 == DFLASH_* || $1 == PFLASH_* ]]; }

# A setting's variable is one that also has a key in config.toml.
is_setting_variable() {
    case $1 in
    LUCEBOX_HOME | LUCEBOX_LAUNCHER | LUCEBOX_HOST_* | LUCEBOX_*_LIBRARY) return 1 ;;
    *) is_lucebox_variable "$1" ;;
    esac
}

is_proxy_variable() { [[ $1 =~ ^((HTTPS?|ALL)_PROXY|(https?|all)_proxy)$ ]]; }

# A shared variable holds no path, so it goes to the service and the container as it is.
is_shared_variable() {
    case $1 in
    HF_HUB_CACHE) return 1 ;;
    HF_TOKEN | HUGGING_FACE_HUB_TOKEN | HF_ENDPOINT | HF_HUB_* | TRANSFORMERS_OFFLINE) ;;
    CUDA_VISIBLE_DEVICES | CUDA_DEVICE_ORDER | NO_PROXY | no_proxy | LUCEBOX_HOST_*) ;;
    *) return 1 ;;
    esac
}

# hub_path PATH: prints the path with its variables expanded, as the hub's client reads it.
hub_path() {
    local expanded='' rest=$1 name reference='[$]([[:alnum:]_]+|[{][[:alnum:]_]+[}])'
    while [[ $rest =~ $reference ]]; do
        name=${BASH_REMATCH[1]//[\{\}]/}
        expanded+=${rest%%"${BASH_REMATCH[0]}"*}$(printenv "$name" || echo "${BASH_REMATCH[0]}")
        rest=${rest#*"${BASH_REMATCH[0]}"}
    done
    absolute_from_cwd "$expanded$rest"
}

hub_home() { echo "${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}"; }

hub_cache() { hub_path "${HF_HUB_CACHE:-${HUGGINGFACE_HUB_CACHE:-$(hub_home)/hub}}"; }

# `hf auth login` saves the token in this file.
hub_token_file() { hub_path "${HF_TOKEN_PATH:-$(hub_home)/token}"; }

# search_path LIST: prints the list with its folders made absolute, and without empty entries.
search_path() {
    local folders folder list=
    IFS=: read -ra folders <<<"$1"
    for folder in ${folders[@]+"${folders[@]}"}; do
        case $folder in
        "") ;;
        /* | \$*) list+=:$folder ;; # The dynamic linker expands $ORIGIN.
        *) list+=:$(absolute_from_cwd "$folder") ;;
        esac
    done
    echo "${list#:}"
}

# service_value NAME: prints the variable's value for the service, which starts in another folder.
# It fails for a variable that the service does not get.
service_value() {
    local value=${!1:-}
    case $1 in
    HF_HOME | HF_HUB_CACHE | HUGGINGFACE_HUB_CACHE | HF_TOKEN_PATH | XDG_CACHE_HOME)
        [[ -n $value ]] && hub_path "$value"
        ;;
    XDG_DATA_HOME | OLLAMA_MODELS | CUDA_HOME | LUCEBOX_CUDA_LIBRARY | LUCEBOX_ENGINE_LIBRARY | \
        SSL_CERT_FILE | REQUESTS_CA_BUNDLE | CURL_CA_BUNDLE | DOCKER_CONFIG | DOCKER_CERT_PATH)
        [[ -n $value ]] && absolute_from_cwd "$value"
        ;;
    LD_LIBRARY_PATH | SSL_CERT_DIR)
        [[ -n $value ]] && search_path "$value"
        ;;
    NVCC_CCBIN) # This is a path, or a name on the PATH.
        if [[ $value == */* ]]; then absolute_from_cwd "$value"; else printf %s "$value"; fi
        ;;
    NVCC_PREPEND_FLAGS | NVCC_APPEND_FLAGS | \
        DOCKER_HOST | DOCKER_CONTEXT | DOCKER_TLS | DOCKER_TLS_VERIFY | DOCKER_API_VERSION)
        printf %s "$value"
        ;;
    *) # An empty value is kept too, as an empty CUDA_VISIBLE_DEVICES hides every GPU
        (is_shared_variable "$1" || is_proxy_variable "$1") && printf %s "$value"
        ;;
    esac
}

service_variables() {
    local name
    for name in $(compgen -e); do
        if service_value "$name" >/dev/null; then echo "$name"; fi
    done
}
