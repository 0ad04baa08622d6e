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

[[ " $* " != *" --help "* ]] || run_cli_in_image "$@"
# Most of these commands take no arguments.
case $#:${1:-} in
1:* | *:logs | *:build | *:print-run | *:serve) ;;
*:*install | *:*start | *:stop | *:enable | *:disable | *:status | *:pull) die "$1 takes no '$2'" ;;
esac
case ${1:-} in
install) install_service ;;
uninstall) uninstall_service ;;
start | restart) start_service "$1" ;;
stop | enable | disable | status) control_service "$1" ;;
logs) show_logs "${@:2}" ;;
build) build_image "${@:2}" ;;
pull) pull_image ;;
print-run) print_run "${@:2}" ;;
serve) serve_in_container "${@:2}" ;;
*) run_cli_in_image "$@" ;;
esac
