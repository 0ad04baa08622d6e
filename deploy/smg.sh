#!/bin/sh
# smg 1.13 before several daemons, as docs/scaling.md explains. A later flag outranks these, or adds to a list.
# Usage: [LUCEBOX_API_KEY=KEY] smg.sh --worker-urls URL... [FLAG...]
set -eu

exec smg launch \
    --host 127.0.0.1 --port 8080 --prometheus-host 127.0.0.1 --disable-tokenizer-autoload \
    --policy cache_aware --balance-abs-threshold 2 --balance-rel-threshold 1.2 \
    --worker-warmup-secs 0 \
    --sticky-sessions --assignment-mode min_load \
    --routing-key-headers x-claude-code-session-id session-id x-session-id \
    --health-check-interval-secs 1 --health-failure-threshold 2 --health-success-threshold 1 \
    --load-monitor-interval 1 \
    --worker-startup-check-interval 1 --worker-startup-timeout-secs 86400 \
    --request-timeout-secs 3600 --shutdown-grace-period-secs 600 \
    ${LUCEBOX_API_KEY:+--api-key "$LUCEBOX_API_KEY"} \
    "$@"
