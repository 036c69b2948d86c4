#!/bin/sh
# Usage: docker/build.sh [cpu|cuda] [options of `docker build` or `buildah build`]
# The image is tagged drillyard:VERSION-FLAVOR. ENGINE names the program to build with.
set -eu
cd "$(dirname "$0")/.."

flavor=cpu
case ${1:-} in
    cpu | cuda) flavor=$1 && shift ;;
    "" | -*) ;;
    *) echo "$1 is no form of the image. Use cpu or cuda." >&2 && exit 2 ;;
esac
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' pyproject.toml)
# Ends in -dirty if tracked files were edited, and is empty outside a checkout.
commit=$(git describe --always --abbrev=40 --dirty --exclude '*' 2> /dev/null || true)

# Docker's client is often installed where no engine runs.
if [ -n "${ENGINE:-}" ]; then
    engine=$ENGINE
elif docker info > /dev/null 2>&1; then
    engine=docker
elif command -v buildah > /dev/null; then
    engine=buildah
else
    echo "No Docker engine answers, and buildah is not on PATH. Start the one or install the other." >&2
    exit 1
fi

exec "$engine" build --build-arg "FLAVOR=$flavor" --build-arg "DRILLYARD_COMMIT=$commit" \
    --tag "drillyard:$version-$flavor" --label "org.opencontainers.image.version=$version" "$@" .
