# `goreleaser release --snapshot --clean` builds everything into dist/.
version: 2
project_name: outbox-relay

builds:
  - main: ./cmd/relay
    binary: relay
    # deploy/check.sh replaces this line, to build for one machine alone.
    targets: [linux_amd64, linux_arm64, darwin_amd64, darwin_arm64]
    env: [CGO_ENABLED=0]
    flags: [-trimpath]
    ldflags: ["-s -w -X main.version=v{{ .Version }}"]
    mod_timestamp: "{{ .CommitTimestamp }}"

archives:
  - files:
      - README.md
      - CHANGELOG.md
      - docs/*.md
      - deploy/grafana/*
      - deploy/kubernetes/*
      - deploy/prometheus/alerts.yml
      - deploy/systemd/*

nfpms:
  - formats: [deb]
    maintainer: Outboxrelay maintainers <maintainers@users.noreply.outboxrelay.example>
    description: Publishes the rows of a PostgreSQL outbox to a message broker
    section: database
    recommends: [ca-certificates]
    contents:
      - src: deploy/systemd/outbox-relay.service
        dst: /usr/lib/systemd/system/outbox-relay.service
      - src: deploy/systemd/relay.env
        dst: /etc/outbox-relay/relay.env
        type: config|noreplace
        file_info: {mode: 0600}
      - src: deploy/prometheus/alerts.yml
        dst: /usr/share/outbox-relay/alerts.yml
      - src: deploy/grafana/dashboard.json
        dst: /usr/share/outbox-relay/dashboard.json
      - src: docs/*.md
        dst: /usr/share/doc/outbox-relay/
    scripts:
      postinstall: deploy/debian/postinst
      preremove: deploy/debian/prerm

release:
  github: {owner: outboxrelay, name: outbox-relay}
  draft: true
