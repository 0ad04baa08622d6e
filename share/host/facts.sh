#!/usr/bin/env bash
# Prints the facts that cannot be seen from inside a container, as NAME=value lines.

quietly() { timeout 10 "$@" 2>/dev/null; }

if grep -qi microsoft /proc/sys/kernel/osrelease 2>/dev/null; then echo IS_WSL=1; fi
if quietly systemctl --user show-environment >/dev/null; then
    echo HAS_SYSTEMD=1
    # The unit sets no limit, but a drop-in may.
    limit=$(quietly systemctl --user show --property=MemoryMax --value lucebox)
    if [[ $limit =~ ^[1-9][0-9]*$ ]]; then echo "SERVICE_MEMORY_MAX=$limit"; fi
fi

# WSL keeps nvidia-smi off a service's PATH.
if gpus=$(PATH=$PATH:/usr/lib/wsl/lib quietly nvidia-smi --format=csv,noheader,nounits \
    --query-gpu=name,compute_cap,memory.total,memory.free,driver_version); then
    echo "GPUS=${gpus//$'\n'/;}"
fi

if version=$(quietly docker version --format '{{.Server.Version}}'); then
    echo HAS_DOCKER=1
    echo "DOCKER_VERSION=$version"
    if quietly docker info --format '{{json .Runtimes}}' | grep -q nvidia; then
        echo HAS_CTK=runtime
    elif grep -rqs nvidia.com/gpu /etc/cdi /var/run/cdi; then
        echo HAS_CTK=cdi
    elif command -v nvidia-ctk >/dev/null; then
        echo HAS_CTK=installed-unwired
    fi
fi
