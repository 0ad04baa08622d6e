# shellcheck shell=bash disable=SC2154 # main.sh sets the variables
# The Docker runtime. Folders are mounted at their own paths, so that settings mean the same inside.

image=$(setting image lucebox):$(word_setting variant cpu)
container=$(setting container lucebox)
models=$(path_setting models "${XDG_DATA_HOME:-$HOME/.local/share}/lucebox/models")

need_docker() {
    docker version >/dev/null 2>&1 || die "Docker is not reachable: install and start it, then" \
        "run 'sudo usermod -aG docker $(id -un)' and log in again. Or go native:" \
        "LUCEBOX_RUNTIME=native lucebox config set runtime native"
}

need_image() {
    need_docker
    docker image inspect "$image" >/dev/null 2>&1 || die "there is no image $image: run 'lucebox build'"
}

build_image() {
    local checkout
    checkout=$(dirname "${cli[0]}")
    [[ -f $checkout/Dockerfile ]] || die "building needs a checkout: run ./lucebox.sh build in one"
    need_docker
    exec docker build --target "${image##*:}" --tag "$image" "$@" "$checkout"
}

pull_image() {
    [[ $image == */* ]] ||
        die "no image is published: run 'lucebox build', or set image to one in your own registry"
    need_docker
    exec docker pull "$image"
}

# mount PATH [:ro], unless it is empty or lies in what is mounted already.
mount() {
    local other
    for other in "" ${mounted[@]+"${mounted[@]}"}; do
        if [[ $1 == "$other" || (-n $other && $1 == "$other"/*) ]]; then return; fi
    done
    if [[ ! -e $1 ]]; then mkdir -p "$1"; fi # or Docker would make it, for root
    mounted+=("$1")
    run+=(--volume "$1:$1${2:-}")
}

mount_existing() { if [[ -e $1 ]]; then mount "$1" :ro; fi; }

# Starts the array `run`. Variables are passed by name, which keeps secrets out of process lists.
start_run_line() {
    local name
    run=(docker run --rm --init --pull never --user "$(id -u):$(id -g)")
    if [[ $image == *:cuda ]]; then run+=(--gpus all); fi
    mounted=()
    mount "$models"
    run+=(--env "LUCEBOX_MODELS=$models" --env "LUCEBOX_HOME=$home" --env "HOME=$HOME")
    run+=(--env "LUCEBOX_CACHE_DIR=$(path_setting cache_dir "$models/.lucebox/cache")")
    for name in cache_dir kv_cache_dir; do mount "$(path_setting "$name" "")"; done
    for name in model draft model_cards_dir chat_template_file; do
        mount_existing "$(path_setting "$name" "")"
    done
    for name in $(compgen -e); do
        case $name in
        LUCEBOX_HOME | LUCEBOX_MODELS | LUCEBOX_CACHE_DIR | LUCEBOX_LAUNCHER) ;;
        LUCEBOX_* | DFLASH_* | PFLASH_* | HF_TOKEN | HF_ENDPOINT) run+=(--env "$name") ;;
        esac
    done
}

# Sets `run` to the line that serves. --host and --port apply to the host's side.
serve_line() {
    local host port words=()
    host=$(setting host 127.0.0.1) port=$(setting port 8080 | tr -d _)
    start_run_line
    while (($#)); do
        case $1 in
        --host=* | --port=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
        --host) host=${2:?needs a value} && shift ;;
        --port) port=${2:?needs a value} && shift ;;
        */* | *.gguf)
            if [[ -e $1 ]]; then set -- "$(absolute "${1#./}" "$PWD")" "${@:2}"; fi
            mount_existing "$1"
            words+=("$1")
            ;;
        *) words+=("$1") ;;
        esac
        shift
    done
    [[ $port =~ ^[0-9]+$ ]] || die "the port must be a plain number, not $port"
    mount_existing "$config"
    run+=(--env "LUCEBOX_PUBLISHED_ON=$host")
    case $host in
    localhost) host=127.0.0.1 ;;
    *:*) host="[$host]" ;;
    esac
    run+=(--name "$container" --publish "$host:$port:8080" --stop-timeout 40)
    run+=("$image" serve ${words[@]+"${words[@]}"})
}

print_run() {
    serve_line "$@"
    printf '%q ' "${run[@]}" | sed 's/ $//'
    echo
}

serve_in_container() {
    need_image
    # Under systemd, the unit that is active is this very process.
    if [[ -z ${INVOCATION_ID:-} ]] && systemctl --user is-active --quiet lucebox 2>/dev/null; then
        die "the service is running already: run 'lucebox stop' first"
    fi
    case $(docker container inspect --format '{{.State.Running}}' "$container" 2>/dev/null) in
    true) die "the container $container is running already: run 'docker stop $container' first" ;;
    false) docker rm "$container" >/dev/null ;;
    esac
    serve_line "$@"
    trap 'docker stop "$container" >/dev/null' INT TERM HUP
    "${run[@]}" &
    # A signal ends the first wait early; the second gives the container's own status.
    wait $! || wait $!
}

run_cli_in_image() {
    local fact
    need_image
    start_run_line
    while read -r fact; do
        local name=LUCEBOX_HOST_${fact%%=*}
        if [[ -z ${!name:-} ]]; then run+=(--env "LUCEBOX_HOST_$fact"); fi
    done < <(bash "$scripts/facts.sh")
    mount "$home"
    if [[ $PWD != / ]]; then mount "$PWD" && run+=(--workdir "$PWD"); fi
    if [[ -t 0 && -t 1 ]]; then run+=(--interactive --tty); fi
    exec "${run[@]}" --network host --no-healthcheck "$image" lucebox "$@"
}
