#!/bin/sh
# Builds FOLDER/otelcol from Debian unstable's sources. The system's packages stay as they are,
# and a second run resumes the first.
set -eu
here=$(dirname "$(realpath "$0")")
mkdir -p "${1:?usage: build.sh FOLDER [flags of go build]}"
cd "$1"
shift

if [ ! -e unpacked ]; then
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
    mkdir -p apt/lists/partial apt/cache/archives/partial apt/none
    echo "deb $mirror sid main" >apt/sources.list
    : >apt/status
    private="-qq -o Dir::Etc::sourcelist=$PWD/apt/sources.list -o Dir::Etc::sourceparts=$PWD/apt/none
        -o Dir::State::lists=$PWD/apt/lists -o Dir::State::status=$PWD/apt/status
        -o Dir::Cache=$PWD/apt/cache"
    apt-get $private update
    apt-get $private install -y --download-only --no-install-recommends \
        golang-opentelemetry-collector-dev golang-go
    for package in apt/cache/archives/golang*.deb; do dpkg -x "$package" root; done
    touch unpacked
fi

GOROOT=$(echo "$PWD"/root/usr/lib/go-1.*)
export GOROOT GOPATH="$PWD/root/usr/share/gocode" GOCACHE="$PWD/cache" GO111MODULE=off CGO_ENABLED=0
export XDG_CONFIG_HOME="$PWD/config"
"$GOROOT/bin/go" telemetry off
"$GOROOT/bin/go" build "$@" -o otelcol "$here/main.go"
