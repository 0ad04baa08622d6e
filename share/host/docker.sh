# shellcheck shell=bash disable=SC2154 # main.sh sets the variables
# The commands of the Docker runtime.

closing_seconds=15 # The server needs this long to stop, once it has drained.

image=$(setting image lucebox):$(lowercase_setting variant cpu)
container=$(setting container lucebox)

require_docker() {
    docker version >/dev/null 2>&1 || die "Docker is not reachable: install and start it, then" \
        "run 'sudo usermod -aG docker $(id -un)' and log in again. Or go native:" \
        "LUCEBOX_RUNTIME=native lucebox config set runtime native"
}

require_image() {
    require_docker
    docker image inspect "$image" >/dev/null 2>&1 || die "there is no image $image: run 'lucebox build'"
}

build_image() {
    local checkout
    checkout=$(dirname "${cli[0]}")
    [[ -f $checkout/Dockerfile ]] || die "building needs a checkout: run ./lucebox.sh build in one"
    require_docker
    exec docker build --target "${image##*:}" --tag "$image" "$@" "$checkout"
}

pull_image() {
    [[ $image == */* ]] ||
        die "no image is published: run 'lucebox build', or set image to one in your own registry"
    require_docker
    exec docker pull "$image"
}

# stop_timeout ARG...: prints the seconds that a server with these arguments may take to stop.
stop_timeout() {
    local delay timeout seconds total=$closing_seconds
    delay=$(setting drain_delay 0)
    timeout=$(setting drain_timeout 30)
    while (($#)); do
        case $1 in
        --drain-delay=*) delay=${1#*=} ;;
        --drain-timeout=*) timeout=${1#*=} ;;
        --drain-delay) delay=${2:-} ;;
        --drain-timeout) timeout=${2:-} ;;
        esac
        shift
    done
    for seconds in "${delay//_/}" "${timeout//_/}"; do
        [[ $seconds =~ ^[0-9]+$ ]] || die "a drain's seconds must be a plain number, not '$seconds'"
        total=$((total + 10#$seconds))
    done
    echo "$total"
}

# Sets `run` to the command that serves. --host and --port apply to the published port.
build_serve_line() {
    local host port seconds other_args=()
    seconds=$(stop_timeout "$@")
    host=$(setting host 127.0.0.1)
    port=$(setting port 8080 | tr -d _)
    while (($#)); do
        case $1 in
        --host=*) host=${1#*=} ;;
        --port=*) port=${1#*=} ;;
        --host) host=${2:-} && shift ;;
        --port) port=${2:-} && shift ;;
        *) other_args+=("$1") ;;
        esac
        shift || break
    done
    [[ -n $host ]] || die "--host needs a value"
    [[ -n $port ]] || die "--port needs a value"
    [[ $port =~ ^[0-9]+$ ]] || die "the port must be a plain number, not $port"

    start_run_line serve ${other_args[@]+"${other_args[@]}"}
    mount_path "$config" ro
    add_mount_options
    set_variable LUCEBOX_PUBLISHED_ON "$host"
    pass_variables bridge
    case $host in
    localhost) host=127.0.0.1 ;;
    *:*) host="[$host]" ;;
    esac
    run+=(--name "$container" --publish "$host:$port:8080" --stop-timeout "$seconds")
    run+=("$image" "${argv[@]}")
}

print_run() {
    build_serve_line "$@"
    printf '%q ' "${run[@]}" | sed 's/ $//'
    echo
}

serve_in_container() {
    require_image
    # Under systemd, the unit that is active is this very process.
    if [[ -z ${INVOCATION_ID:-} ]] && systemctl --user is-active --quiet lucebox 2>/dev/null; then
        die "the service is running already: run 'lucebox stop' first"
    fi
    case $(docker container inspect --format '{{.State.Running}}' "$container" 2>/dev/null) in
    true) die "the container $container is running already: run 'docker stop $container' first" ;;
    false) docker rm "$container" >/dev/null ;;
    esac
    build_serve_line "$@"
    trap 'docker stop "$container" >/dev/null' INT TERM HUP
    "${run[@]}" &
    # A signal ends the first wait early; the second gives the container's own status.
    wait $! || wait $!
}

run_cli_in_image() {
    local fact name
    require_image
    start_run_line "$@"
    while read -r fact; do
        name=LUCEBOX_HOST_${fact%%=*}
        if [[ -z ${!name:-} ]]; then set_variable "$name" "${fact#*=}"; fi
    done < <(bash "$scripts/facts.sh")
    make_folder LUCEBOX_HOME "$home"
    mount_path "$home" rw
    if [[ -L $config && -e $config ]]; then
        # A rewrite replaces the file that the link leads to, which needs a writable folder.
        mount_path "$(dirname "$(absolute_path "$(readlink "$config")" "$home")")" rw
        mount_path "$config" rw
    fi
    if [[ $PWD != / ]]; then
        mount_path "$(pwd -P)" rw
        run+=(--workdir "$(pwd -P)")
    fi
    add_mount_options
    pass_variables host
    if [[ -t 0 && -t 1 ]]; then
        run+=(--interactive --tty)
    elif [[ ! -t 0 && (${1:-} == chat || ${1:-} == run) ]]; then
        run+=(--interactive) # They read what is piped in.
    fi
    exec "${run[@]}" --network host --no-healthcheck "$image" lucebox ${argv[@]+"${argv[@]}"}
}
