#!/bin/sh
# The store's tests start real Redis servers. Install Debian's when there is none.
set -eu

command -v redis-server >/dev/null && exit 0
if ! command -v apt-get >/dev/null; then
    echo "The tests need redis-server on PATH. Install it with this system's packages." >&2
    exit 1
fi

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

as_root apt-get update -qq
as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends redis-server
