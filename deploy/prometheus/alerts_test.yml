# promtool test rules deploy/prometheus/alerts_test.yml
#
# In each test one destination or consumer must alert, and the others must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a stopped broker, but not a pause, a drain or an idle relay
    interval: 1m
    input_series:
      - {series: 'outbox_relay_oldest_pending_seconds{destination="stuck",instance="a"}', values: 0+60x20}
      - {series: 'outbox_relay_oldest_pending_seconds{destination="stuck",instance="b"}', values: 0+60x20}
      - {series: 'outbox_relay_publishes_total{destination="stuck",outcome="confirmed"}', values: 7+0x20}
      - {series: 'outbox_relay_paused{destination="stuck"}', values: 0+0x20}
      - {series: 'outbox_relay_oldest_pending_seconds{destination="paused"}', values: 0+60x20}
      - {series: 'outbox_relay_oldest_retrying_seconds{destination="paused"}', values: 900+60x20}
      - {series: 'outbox_relay_paused{destination="paused"}', values: 1+0x20}
      - {series: 'outbox_relay_oldest_pending_seconds{destination="draining"}', values: 0 9000-60x19}
      - {series: 'outbox_relay_publishes_total{destination="draining",outcome="confirmed"}', values: 0+1000x20}
      - {series: 'outbox_relay_oldest_pending_seconds{destination="idle"}', values: 0+0x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: OutboxStalled, exp_alerts: []}
      - eval_time: 6m
        alertname: OutboxStalled
        exp_alerts:
          - exp_labels: {destination: stuck, severity: critical, cause: waiting}
            exp_annotations: {summary: Messages for stuck are not being sent. Run relay doctor.}

  - name: one lane stuck while the others flow
    interval: 1m
    input_series:
      - {series: 'outbox_relay_oldest_pending_seconds{destination="stuck"}', values: 0+60x70}
      - {series: 'outbox_relay_publishes_total{destination="stuck",outcome="confirmed"}', values: 0+1000x70}
    alert_rule_test:
      - {eval_time: 30m, alertname: OutboxStalled, exp_alerts: []}
      - eval_time: 65m
        alertname: OutboxStalled
        exp_alerts:
          - exp_labels: {destination: stuck, severity: critical, cause: waiting}
            exp_annotations: {summary: Messages for stuck are not being sent. Run relay doctor.}

  - name: a full queue
    interval: 1m
    input_series:
      - {series: 'outbox_relay_oldest_retrying_seconds{destination="full"}', values: 0+60x20}
      - {series: 'outbox_relay_oldest_retrying_seconds{destination="brief"}', values: 0+60x8 0+0x11}
    alert_rule_test:
      - {eval_time: 15m, alertname: OutboxStalled, exp_alerts: []}
      - eval_time: 16m
        alertname: OutboxStalled
        exp_alerts:
          - exp_labels: {destination: full, severity: warning, cause: refused}
            exp_annotations: {summary: The broker keeps turning down messages for full. Run relay status.}

  - name: every relay cut off or gone, but not one of two
    interval: 1m
    input_series:
      - {series: 'outbox_relay_database_up{destination="cut",instance="a"}', values: 1 0+0x10}
      - {series: 'outbox_relay_database_up{destination="gone",job="shop"}', values: 1 1 stale}
      - {series: 'outbox_relay_database_up{destination="gone",job="billing"}', values: 1+0x10}
      - {series: 'outbox_relay_database_up{destination="spare",instance="a"}', values: 1 0+0x10}
      - {series: 'outbox_relay_database_up{destination="spare",instance="b"}', values: 1+0x10}
      - {series: 'outbox_relay_database_up{destination="spare",instance="c"}', values: 1 stale}
    alert_rule_test:
      - {eval_time: 3m, alertname: OutboxStalled, exp_alerts: []}
      - eval_time: 6m
        alertname: OutboxStalled
        exp_alerts:
          - exp_labels: {destination: cut, severity: critical, cause: database}
            exp_annotations: {summary: No relay for cut can read the outbox. Run relay doctor.}
          - exp_labels: {destination: gone, job: shop, severity: critical, cause: no_relay}
            exp_annotations: {summary: No relay for gone answers scrapes.}

  - name: a halt, and a backlog query that fails always or often, but not once
    interval: 1m
    input_series:
      - {series: 'outbox_relay_halted{destination="halted"}', values: 1+0x10}
      - {series: 'outbox_relay_halted{destination="once"}', values: 0+0x10}
      - {series: 'outbox_relay_backlog_up{destination="always"}', values: 0+0x10}
      - {series: 'outbox_relay_backlog_up{destination="often"}', values: 0 1 0 0 1 0 1 0 0 1 1}
      - {series: 'outbox_relay_backlog_up{destination="once"}', values: 1 1 1 0 1+0x6}
      - {series: 'outbox_relay_database_up{destination="always"}', values: 1+0x10}
      - {series: 'outbox_relay_database_up{destination="often"}', values: 1+0x10}
      - {series: 'outbox_relay_database_up{destination="once"}', values: 1+0x10}
    alert_rule_test:
      - eval_time: 9m
        alertname: OutboxStalled
        exp_alerts:
          - exp_labels: {destination: halted, severity: critical, cause: halted}
            exp_annotations: {summary: A relay for halted has halted to keep its guarantees. Run relay doctor.}
          - exp_labels: {destination: always, severity: critical, cause: unmeasured}
            exp_annotations: {summary: No relay for always can measure the backlog. Read a relay's log.}
          - exp_labels: {destination: often, severity: critical, cause: unmeasured}
            exp_annotations: {summary: No relay for often can measure the backlog. Read a relay's log.}

  - name: a backlog that grows, counted once, but not a burst, a small one or scheduled rows
    interval: 1m
    input_series:
      - {series: 'outbox_relay_backlog_messages{destination="slow",status="pending",instance="a"}', values: 0+200x30}
      - {series: 'outbox_relay_backlog_messages{destination="slow",status="pending",instance="b"}', values: 0+200x30}
      - {series: 'outbox_relay_backlog_messages{destination="slow",status="held",instance="a"}', values: 0+100x30}
      - {series: 'outbox_relay_backlog_messages{destination="burst",status="pending"}', values: 0+0x10 90000-1000x20}
      - {series: 'outbox_relay_backlog_messages{destination="small",status="pending"}', values: 0+10x30}
      - {series: 'outbox_relay_backlog_messages{destination="planned",status="scheduled"}', values: 0+1000x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: OutboxBacklogGrowing, exp_alerts: []}
      - eval_time: 30m
        alertname: OutboxBacklogGrowing
        exp_alerts:
          - exp_labels: {destination: slow, severity: warning}
            exp_annotations: {summary: The backlog for slow has grown to 9k. Run relay status.}

  - name: dead letters, until they are mended
    interval: 1m
    input_series:
      - {series: 'outbox_relay_backlog_messages{destination="shop",status="dead",instance="a"}', values: 0 2 2 2 0}
      - {series: 'outbox_relay_backlog_messages{destination="shop",status="dead",instance="b"}', values: 0 2 2 2 0}
      - {series: 'outbox_relay_backlog_messages{destination="well",status="retrying"}', values: 5+0x4}
    alert_rule_test:
      - eval_time: 3m
        alertname: OutboxDeadLetters
        exp_alerts:
          - exp_labels: {destination: shop, severity: warning}
            exp_annotations: {summary: "Dead messages for shop: 2. Run relay list --status dead."}
      - {eval_time: 4m, alertname: OutboxDeadLetters, exp_alerts: []}

  - name: a parked message, soon and much later
    interval: 1m
    input_series:
      - {series: 'outbox_inbox_backlog_messages{consumer="billing",state="parked"}', values: 0 2+0x10}
      - {series: 'outbox_inbox_backlog_messages{consumer="mail",state="retrying"}', values: 2+0x11}
      - {series: 'outbox_inbox_oldest_seconds{consumer="billing",state="parked"}', values: 6900+60x11}
    alert_rule_test:
      - eval_time: 3m
        alertname: InboxParked
        exp_alerts:
          - &parked
            exp_labels: {consumer: billing, severity: warning}
            exp_annotations: {summary: "Parked messages for billing: 2. Run relay inbox list --state parked."}
      - eval_time: 10m
        alertname: InboxParked
        exp_alerts:
          - *parked
          - exp_labels: {consumer: billing, severity: critical}
            exp_annotations: {summary: "A parked message for billing is 2h 5m 0s old, and holds its key."}

  - name: no worker, a full inbox, a receiver that is gone and no figures, but not a standby that is cut off
    interval: 1m
    input_series:
      - {series: 'outbox_inbox_oldest_seconds{consumer="idle",state="waiting"}', values: 0+60x20}
      - {series: 'outbox_inbox_database_up{consumer="full"}', values: 1+0x20}
      - {series: 'outbox_inbox_source_up{consumer="full"}', values: 1+0x20}
      - {series: 'outbox_inbox_full{consumer="full"}', values: 1+0x20}
      - {series: 'outbox_inbox_database_up{consumer="gone"}', values: 1 1 stale}
      - {series: 'outbox_inbox_backlog_up{consumer="blind"}', values: 0+0x20}
      - {series: 'outbox_inbox_database_up{consumer="fine",instance="a"}', values: 1+0x20}
      - {series: 'outbox_inbox_source_up{consumer="fine",instance="a"}', values: 1+0x20}
      - {series: 'outbox_inbox_full{consumer="fine",instance="a"}', values: 0+0x20}
      - {series: 'outbox_inbox_database_up{consumer="fine",instance="b"}', values: 1+0x20}
      - {series: 'outbox_inbox_source_up{consumer="fine",instance="b"}', values: 0+0x20}
      - {series: 'outbox_inbox_full{consumer="fine",instance="b"}', values: 0+0x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: InboxStalled, exp_alerts: []}
      - eval_time: 20m
        alertname: InboxStalled
        exp_alerts:
          - exp_labels: {consumer: idle, severity: warning, cause: waiting, state: waiting}
            exp_annotations: {summary: A message for idle has been waiting for over 10 minutes. Run relay status.}
          - exp_labels: {consumer: full, severity: critical, cause: receiver}
            exp_annotations: {summary: Nothing is being received for full. Run relay doctor.}
          - exp_labels: {consumer: gone, severity: critical, cause: receiver}
            exp_annotations: {summary: Nothing is being received for gone. Run relay doctor.}
          - exp_labels: {consumer: blind, severity: warning, cause: unmeasured}
            exp_annotations: {summary: The inbox of blind cannot be measured. Run relay doctor.}

  - name: steady duplicates, but not one crash, an idle consumer or an outage
    interval: 1m
    input_series:
      - {series: 'outbox_inbox_duplicates_total{consumer="billing"}', values: 0+60x20}
      - {series: 'outbox_inbox_processed_total{consumer="billing"}', values: 0+540x20}
      - {series: 'outbox_inbox_duplicates_total{consumer="received"}', values: 0+60x20}
      - {series: 'outbox_inbox_received_total{consumer="received"}', values: 0+240x20}
      - {series: 'outbox_inbox_duplicates_total{consumer="crashed"}', values: 0 0 1000+0x18}
      - {series: 'outbox_inbox_processed_total{consumer="crashed"}', values: 0+60x20}
      - {series: 'outbox_inbox_duplicates_total{consumer="idle"}', values: 3+0x20}
      - {series: 'outbox_inbox_processed_total{consumer="idle"}', values: 9+0x20}
      - {series: 'outbox_relay_publishes_total{destination="flaky",outcome="unknown"}', values: 0+60x20}
      - {series: 'outbox_relay_publishes_total{destination="flaky",outcome="confirmed"}', values: 0+180x20}
      - {series: 'outbox_relay_publishes_total{destination="down",outcome="unknown"}', values: 0+60x20}
      - {series: 'outbox_relay_publishes_total{destination="down",outcome="confirmed"}', values: 9+0x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: OutboxDuplicateRate, exp_alerts: []}
      - eval_time: 20m
        alertname: OutboxDuplicateRate
        exp_alerts:
          - exp_labels: {consumer: billing, severity: warning, seen_by: consumer}
            exp_annotations: {summary: 10% of the deliveries to billing are duplicates.}
          - exp_labels: {consumer: received, severity: warning, seen_by: consumer}
            exp_annotations: {summary: 20% of the deliveries to received are duplicates.}
          - exp_labels: {destination: flaky, severity: warning, seen_by: relay}
            exp_annotations: {summary: "25% of the publishes for flaky get no answer, and may arrive twice."}

  - name: a lost record of a transaction, for an hour
    interval: 1m
    input_series:
      - {series: 'outbox_relay_transaction_gaps_total{destination="lost"}', values: 1+0x70}
      - {series: 'outbox_relay_transaction_gaps_total{destination="sound"}', values: 0+0x70}
    alert_rule_test:
      - eval_time: 2m
        alertname: OutboxDuplicateRate
        exp_alerts:
          - exp_labels: {destination: lost, severity: critical, seen_by: transactions}
            exp_annotations: {summary: Messages for lost may have reached Kafka twice in spite of transactions.}
      - {eval_time: 70m, alertname: OutboxDuplicateRate, exp_alerts: []}

  - name: a stuck tenant, beside one that is paused, one that flows and one that is dropped
    interval: 1m
    input_series:
      - {series: 'outbox_relay_oldest_pending_seconds{destination="mail",outbox="shop/stuck"}', values: 0+60x10}
      - {series: 'outbox_relay_sink_up{destination="mail",outbox="shop/stuck"}', values: 1+0x10}
      - {series: 'outbox_relay_paused{destination="mail",outbox="shop/stuck"}', values: 0+0x10}
      - {series: 'outbox_relay_oldest_pending_seconds{destination="mail",outbox="shop/paused"}', values: 0+60x10}
      - {series: 'outbox_relay_paused{destination="mail",outbox="shop/paused"}', values: 1+0x10}
      - {series: 'outbox_relay_publishes_total{destination="mail",outbox="shop/busy",outcome="confirmed"}', values: 0+100x10}
      - {series: 'outbox_relay_database_up{destination="mail",outbox="shop/busy"}', values: 1+0x10}
      - {series: 'outbox_relay_database_up{destination="mail",outbox="shop/dropped"}', values: 1 1 stale}
      - {series: 'outbox_relay_database_up{destination="mail",outbox="shop/old"}', values: 0+0x10}
      - {series: 'outbox_relay_backlog_messages{destination="mail",outbox="shop/busy",status="dead"}', values: 1+0x10}
    alert_rule_test:
      - eval_time: 8m
        alertname: OutboxStalled
        exp_alerts:
          - exp_labels: {destination: mail, outbox: shop/stuck, severity: critical, cause: waiting}
            exp_annotations: {summary: "Messages for mail in shop/stuck are not being sent. Run relay doctor."}
          - exp_labels: {destination: mail, outbox: shop/old, severity: critical, cause: database}
            exp_annotations: {summary: "No relay for mail in shop/old can read the outbox. Run relay doctor."}
      - eval_time: 8m
        alertname: OutboxDeadLetters
        exp_alerts:
          - exp_labels: {destination: mail, outbox: shop/busy, severity: warning}
            exp_annotations: {summary: "Dead messages for mail in shop/busy: 1. Run relay list --status dead."}

  - name: a broker that is down or silent is one alert for all its tenants
    interval: 1m
    input_series:
      - {series: 'outbox_relay_oldest_pending_seconds{destination="down",outbox="shop/a"}', values: 0+60x30}
      - {series: 'outbox_relay_sink_up{destination="down",outbox="shop/a"}', values: 0+0x30}
      - {series: 'outbox_relay_oldest_pending_seconds{destination="down",outbox="shop/b"}', values: 0+60x30}
      - {series: 'outbox_relay_sink_up{destination="down",outbox="shop/b"}', values: 0+0x30}
      - {series: 'outbox_relay_backlog_messages{destination="down",outbox="shop/a",status="pending"}', values: 0+200x30}
      - {series: 'outbox_relay_oldest_pending_seconds{destination="silent",outbox="shop/a"}', values: 0+60x30}
      - {series: 'outbox_relay_oldest_pending_seconds{destination="silent",outbox="shop/b"}', values: 0+60x30}
      - {series: 'outbox_relay_oldest_pending_seconds{destination="silent",outbox="shop/c"}', values: 0+60x30}
      - {series: 'outbox_relay_oldest_pending_seconds{destination="silent",outbox="shop/d"}', values: 0+60x30}
      - {series: 'outbox_relay_oldest_pending_seconds{destination="silent",outbox="shop/e"}', values: 0+60x30}
      - {series: 'outbox_relay_oldest_pending_seconds{destination="silent",outbox="shop/f"}', values: 0+60x30}
      - {series: 'outbox_relay_oldest_pending_seconds{destination="alone"}', values: 0+60x30}
      - {series: 'outbox_relay_sink_up{destination="alone"}', values: 0+0x30}
    alert_rule_test:
      - eval_time: 8m
        alertname: OutboxStalled
        exp_alerts:
          - exp_labels: {destination: down, severity: critical, cause: broker}
            exp_annotations: {summary: "The broker takes nothing for down. Outboxes that wait: 2. Run relay doctor."}
          - exp_labels: {destination: silent, severity: critical, cause: broker}
            exp_annotations: {summary: "The broker takes nothing for silent. Outboxes that wait: 6. Run relay doctor."}
          - exp_labels: {destination: alone, severity: critical, cause: waiting}
            exp_annotations: {summary: "Messages for alone are not being sent. Run relay doctor."}
      - eval_time: 30m
        alertname: OutboxBacklogGrowing
        exp_alerts: []

  - name: so is a server that is down
    interval: 1m
    input_series:
      - {series: 'outbox_relay_database_up{destination="mail",outbox="shop/a"}', values: 0+0x10}
      - {series: 'outbox_relay_database_up{destination="mail",outbox="shop/b"}', values: 0+0x10}
      - {series: 'outbox_relay_database_up{destination="mail",outbox="shop/c"}', values: 0+0x10}
      - {series: 'outbox_relay_database_up{destination="mail",outbox="shop/d"}', values: 0+0x10}
      - {series: 'outbox_relay_database_up{destination="mail",outbox="shop/e"}', values: 0+0x10}
      - {series: 'outbox_relay_database_up{destination="mail",outbox="shop/f"}', values: 0+0x10}
    alert_rule_test:
      - eval_time: 8m
        alertname: OutboxStalled
        exp_alerts:
          - exp_labels: {destination: mail, severity: critical, cause: databases}
            exp_annotations: {summary: "No relay for mail can read 6 of its outboxes. Run relay status."}
