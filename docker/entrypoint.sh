#!/bin/sh
set -eu

case ${1:-serve} in
serve)
    [ $# -eq 0 ] || shift
    # These flags override config.toml, which holds the address that is published on the host.
    exec lucebox serve --host 0.0.0.0 --port 8080 "$@"
    ;;
-*) exec "$0" serve "$@" ;;
benchmark) exec lucebox "$@" ;;
shell) exec bash ;;
*) exec "$@" ;;
esac
