# Alerts for Outbox Relay. docs/runbook.md has a section under each name.
#
# Every relay of a destination reports the same backlog, so gauges take max.
# The labels namespace and job keep separate deployments apart. The label outbox
# is there only where one relay can serve several.
groups:
  - name: outbox-relay
    rules:
      - record: destination:outbox_relay_backlog_messages:waiting
        expr: |
          sum without (status) (max by (namespace, job, outbox, destination, status) (
            outbox_relay_backlog_messages{status=~"pending|retrying|held"}))

      # A drain has old rows too, so while others flow it takes longer.
      - record: outbox:outbox_relay_oldest_pending_seconds:stalled
        expr: |
          (
            max by (namespace, job, outbox, destination) (outbox_relay_oldest_pending_seconds) > 120
              unless sum by (namespace, job, outbox, destination) (rate(outbox_relay_publishes_total{outcome="confirmed"}[2m])) > 0
            or max by (namespace, job, outbox, destination) (min_over_time(outbox_relay_oldest_pending_seconds[30m])) > 1800
          )
          unless max by (namespace, job, outbox, destination) (outbox_relay_paused) == 1

      # Outboxes share their broker, so its outage is one alert. It shows as a sink that
      # is down, or as many stalls while no outbox gets anything confirmed.
      - record: destination:outbox_relay_stalled_outboxes:broker
        expr: |
          count by (namespace, job, destination) (outbox:outbox_relay_oldest_pending_seconds:stalled{outbox!=""})
            and on (namespace, job, destination) (
              outbox:outbox_relay_oldest_pending_seconds:stalled
              and max by (namespace, job, outbox, destination) (min_over_time(outbox_relay_sink_up[2m])) == 0)
          or count by (namespace, job, destination) (outbox:outbox_relay_oldest_pending_seconds:stalled) > 5
            unless sum by (namespace, job, destination) (rate(outbox_relay_publishes_total{outcome="confirmed"}[2m])) > 0

      - alert: OutboxStalled
        expr: destination:outbox_relay_stalled_outboxes:broker
        for: 3m
        labels: {severity: critical, cause: broker}
        annotations:
          summary: "The broker takes nothing for {{ $labels.destination }}. Outboxes that wait: {{ $value }}. Run relay doctor."

      - alert: OutboxStalled
        expr: |
          outbox:outbox_relay_oldest_pending_seconds:stalled
          unless on (namespace, job, destination) destination:outbox_relay_stalled_outboxes:broker
        for: 3m
        labels: {severity: critical, cause: waiting}
        annotations:
          summary: Messages for {{ $labels.destination }}{{ with $labels.outbox }} in {{ . }}{{ end }} are not being sent. Run relay doctor.

      - alert: OutboxStalled
        expr: |
          max by (namespace, job, outbox, destination) (outbox_relay_oldest_retrying_seconds) > 600
          unless max by (namespace, job, outbox, destination) (outbox_relay_paused) == 1
        for: 5m
        labels: {severity: warning, cause: refused}
        annotations:
          summary: The broker keeps turning down messages for {{ $labels.destination }}{{ with $labels.outbox }} in {{ . }}{{ end }}. Run relay status.

      - alert: OutboxStalled
        expr: max by (namespace, job, outbox, destination) (outbox_relay_halted) == 1
        for: 1m
        labels: {severity: critical, cause: halted}
        annotations:
          summary: A relay for {{ $labels.destination }}{{ with $labels.outbox }} in {{ . }}{{ end }} has halted to keep its guarantees. Run relay doctor.

      # In these three cases there is no backlog figure to go by.
      - alert: OutboxStalled
        expr: |
          max by (namespace, job, outbox, destination) (avg_over_time(outbox_relay_backlog_up[5m])) < 0.75
          and max by (namespace, job, outbox, destination) (outbox_relay_database_up) == 1
        for: 5m
        labels: {severity: critical, cause: unmeasured}
        annotations:
          summary: No relay for {{ $labels.destination }}{{ with $labels.outbox }} in {{ . }}{{ end }} can measure the backlog. Read a relay's log.

      # Likewise a server that is down is one alert.
      - record: destination:outbox_relay_unread_outboxes:many
        expr: count without (outbox) (max by (namespace, job, outbox, destination) (outbox_relay_database_up) == 0) > 5

      - alert: OutboxStalled
        expr: destination:outbox_relay_unread_outboxes:many
        for: 3m
        labels: {severity: critical, cause: databases}
        annotations:
          summary: No relay for {{ $labels.destination }} can read {{ $value }} of its outboxes. Run relay status.

      - alert: OutboxStalled
        expr: |
          max by (namespace, job, outbox, destination) (outbox_relay_database_up) == 0
          unless on (namespace, job, destination) destination:outbox_relay_unread_outboxes:many
        for: 3m
        labels: {severity: critical, cause: database}
        annotations:
          summary: No relay for {{ $labels.destination }}{{ with $labels.outbox }} in {{ . }}{{ end }} can read the outbox. Run relay doctor.

      # Not by outbox, since the series of one that is dropped end too.
      - alert: OutboxStalled
        expr: |
          group by (namespace, job, destination) (max_over_time(outbox_relay_database_up[1d]))
          unless group by (namespace, job, destination) (outbox_relay_database_up)
        for: 3m
        labels: {severity: critical, cause: no_relay}
        annotations:
          summary: No relay for {{ $labels.destination }} answers scrapes.

      # This one fires during a pause too, in case the pause was forgotten.
      - alert: OutboxBacklogGrowing
        expr: |
          destination:outbox_relay_backlog_messages:waiting > 1000
          and destination:outbox_relay_backlog_messages:waiting > destination:outbox_relay_backlog_messages:waiting offset 10m
          unless on (namespace, job, destination) destination:outbox_relay_stalled_outboxes:broker
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The backlog for {{ $labels.destination }}{{ with $labels.outbox }} in {{ . }}{{ end }} has grown to {{ $value | humanize }}. Run relay status.

      - alert: OutboxDeadLetters
        expr: max by (namespace, job, outbox, destination) (outbox_relay_backlog_messages{status="dead"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Dead messages for {{ $labels.destination }}{{ with $labels.outbox }} in {{ . }}{{ end }}: {{ $value }}. Run relay list --status dead."

      - alert: InboxParked
        expr: max by (namespace, job, consumer) (outbox_inbox_backlog_messages{state="parked"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Parked messages for {{ $labels.consumer }}: {{ $value }}. Run relay inbox list --state parked."

      # An hour of retries comes before most parkings, so this is an hour after the warning.
      - alert: InboxParked
        expr: max by (namespace, job, consumer) (outbox_inbox_oldest_seconds{state="parked"}) > 7200
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A parked message for {{ $labels.consumer }} is {{ $value | humanizeDuration }} old, and holds its key.

      - alert: InboxStalled
        expr: max by (namespace, job, consumer, state) (outbox_inbox_oldest_seconds{state=~"waiting|retrying"}) > 600
        for: 5m
        labels: {severity: warning, cause: "{{ $labels.state }}"}
        annotations:
          summary: A message for {{ $labels.consumer }} has been {{ $labels.state }} for over 10 minutes. Run relay status.

      - alert: InboxStalled
        expr: |
          max by (namespace, job, consumer) (outbox_inbox_database_up * outbox_inbox_source_up * (1 - outbox_inbox_full)) == 0
          or group by (namespace, job, consumer) (max_over_time(outbox_inbox_database_up[1d]))
            unless group by (namespace, job, consumer) (outbox_inbox_database_up)
        for: 3m
        labels: {severity: critical, cause: receiver}
        annotations:
          summary: Nothing is being received for {{ $labels.consumer }}. Run relay doctor.

      - alert: InboxStalled
        expr: max by (namespace, job, consumer) (avg_over_time(outbox_inbox_backlog_up[5m])) < 0.75
        for: 5m
        labels: {severity: warning, cause: unmeasured}
        annotations:
          summary: The inbox of {{ $labels.consumer }} cannot be measured. Run relay doctor.

      # One crash gives a burst that leaves the window before this fires.
      - alert: OutboxDuplicateRate
        expr: |
          sum by (namespace, job, consumer) (rate(outbox_inbox_duplicates_total[5m]))
          / sum by (namespace, job, consumer) (
            rate(outbox_inbox_duplicates_total[5m]) + (rate(outbox_inbox_processed_total[5m]) or rate(outbox_inbox_received_total[5m])))
          > 0.05
        for: 15m
        labels: {severity: warning, seen_by: consumer}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the deliveries to {{ $labels.consumer }} are duplicates."

      # It mostly happens as a relay starts, before a scrape has seen the count at zero.
      - alert: OutboxDuplicateRate
        expr: |
          sum by (namespace, job, outbox, destination) (
            outbox_relay_transaction_gaps_total > 0 unless outbox_relay_transaction_gaps_total == outbox_relay_transaction_gaps_total offset 1h)
        labels: {severity: critical, seen_by: transactions}
        annotations:
          summary: Messages for {{ $labels.destination }}{{ with $labels.outbox }} in {{ . }}{{ end }} may have reached Kafka twice in spite of transactions.

      # A publish without an answer is repeated, though it may have arrived.
      - alert: OutboxDuplicateRate
        expr: |
          sum by (namespace, job, outbox, destination) (rate(outbox_relay_publishes_total{outcome="unknown"}[5m]))
          / sum by (namespace, job, outbox, destination) (rate(outbox_relay_publishes_total{outcome=~"unknown|confirmed"}[5m]))
          > 0.05 < 1
        for: 15m
        labels: {severity: warning, seen_by: relay}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the publishes for {{ $labels.destination }}{{ with $labels.outbox }} in {{ . }}{{ end }} get no answer, and may arrive twice."
