#!/usr/bin/env bash
# Tests the alert rules, builds a snapshot for this machine, and relays a row
# with the .deb. Needs promtool, goreleaser, dpkg and systemd-analyze in PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

for tool in promtool goreleaser dpkg systemd-analyze; do
	command -v "$tool" >/dev/null || { echo "$tool is not in PATH; docs/deploy.md says where to get it" >&2; exit 1; }
done
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

promtool check rules deploy/prometheus/alerts.yml
promtool test rules deploy/prometheus/alerts_test.yml

goreleaser check
# `goreleaser release` has no flag for a single target.
{
	sed "s/^    targets: .*/    targets: [linux_$(go env GOHOSTARCH)]/" .goreleaser.yaml
	echo "dist: $scratch/dist"
} >"$scratch/goreleaser.yaml"
goreleaser release --snapshot --config "$scratch/goreleaser.yaml"

go test -count=1 -v ./deploy -deb "$scratch"/dist/*.deb -promtool promtool
