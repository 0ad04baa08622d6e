#!/usr/bin/env bash
# Runs the commands that act on the host itself: the service's and Docker's.
# Usage: main.sh LUCEBOX-COMMAND... -- COMMAND [ARG...]
# shellcheck source-path=SCRIPTDIR
set -euo pipefail

scripts=$(dirname "${BASH_SOURCE[0]}")
cli=()
while [[ $1 != -- ]]; do
    cli+=("$1")
    shift
done
shift

source "$scripts/settings.sh"
source "$scripts/environment.sh"
source "$scripts/paths.sh"
source "$scripts/mounts.sh"
source "$scripts/container.sh"
source "$scripts/docker.sh"
source "$scripts/service.sh"

for arg; do
    if [[ $arg == -- ]]; then break; fi
    if [[ $arg == -h || $arg == --help ]]; then run_cli_in_image "$@"; fi
done
# Most of these commands take no arguments, and some are about a model or a server if they have any.
case $#:${1:-} in
1:* | *:logs | *:build | *:print-run | *:serve) ;;
*:pull | *:stop | *:status) run_cli_in_image "$@" ;;
*:*install | *:*start | *:enable | *:disable) die "$1 takes no '$2'" ;;
esac
case ${1:-} in
install) install_service ;;
uninstall) uninstall_service ;;
start | restart) start_service "$1" ;;
stop) stop_service ;;
enable | disable) control_service "$1" ;;
status) show_status_in_docker ;;
service-status) show_service_status ;; # Python's `status` asks for this.
logs) show_logs "${@:2}" ;;
build) build_image "${@:2}" ;;
pull) pull_image ;;
print-run) print_run "${@:2}" ;;
serve) serve_in_container "${@:2}" ;;
*) run_cli_in_image "$@" ;;
esac
