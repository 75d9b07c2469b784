#!/bin/sh
# Installs the Ubuntu packages that every image needs, and any that are given as arguments.
set -eu
apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
    ca-certificates python3-venv "$@"
rm -rf /var/lib/apt/lists/*
python3 -m venv /opt/quartet
useradd --non-unique --uid 1000 --create-home quartet
# A new volume takes the owner of the folder that it is mounted on.
install --directory --owner 1000 /srv/cache /srv/certs /srv/gpus /srv/runs
