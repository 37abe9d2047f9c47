# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a relay goes down, and then is not scraped at all
    interval: 1m
    input_series:
      - {series: 'up{job="fedrelay", instance="a"}', values: 1 1 0x5 stale}
    alert_rule_test:
      - {eval_time: 3m, alertname: FedrelayDown}
      - eval_time: 5m
        alertname: FedrelayDown
        exp_alerts:
          - exp_labels: {severity: page, job: fedrelay, instance: a}
            exp_annotations:
              summary: "The relay cannot be scraped."
              runbook: runbook.md#fedrelaydown
      - eval_time: 12m
        alertname: FedrelayDown
        exp_alerts:
          - exp_labels: {severity: page, job: fedrelay}
            exp_annotations:
              summary: "The relay cannot be scraped."
              runbook: runbook.md#fedrelaydown

  - name: two restarts are an upgrade, and three a loop
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="fedrelay"}', values: 1 2 3 3 4x5}
      - {series: 'process_start_time_seconds{job="other"}', values: 1+1x9}
    alert_rule_test:
      - {eval_time: 3m, alertname: FedrelayRestarting}
      - eval_time: 5m
        alertname: FedrelayRestarting
        exp_alerts:
          - exp_labels: {severity: page, job: fedrelay}
            exp_annotations:
              summary: "The relay has restarted 3 times in half an hour."
              runbook: runbook.md#fedrelayrestarting

  - name: a stuck peer pages, unless it was paused
    interval: 1m
    input_series:
      - {series: 'fedrelay_peer_health{peer="b.example", state="stuck"}', values: 1x10}
      - {series: 'fedrelay_peer_state{peer="b.example", state="paused"}', values: 0x10}
      - {series: 'fedrelay_peer_health{peer="paused.example", state="stuck"}', values: 1x10}
      - {series: 'fedrelay_peer_state{peer="paused.example", state="paused"}', values: 1x10}
      - {series: 'fedrelay_peer_health{peer="well.example", state="stuck"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: FedrelayPeerStuck}
      - eval_time: 6m
        alertname: FedrelayPeerStuck
        exp_alerts:
          - exp_labels: {severity: page, peer: b.example, state: stuck}
            exp_annotations:
              summary: "Messages to or from b.example are not moving."
              runbook: runbook.md#fedrelaypeerstuck

  - name: a peer is away, and no other alert says so
    interval: 1m
    input_series:
      - {series: 'fedrelay_peer_breaker{peer="b.example", state="closed"}', values: 0x40}
      - {series: 'fedrelay_peer_breaker{peer="well.example", state="closed"}', values: 1x40}
      - {series: 'fedrelay_peer_breaker{peer="stuck.example", state="closed"}', values: 0x40}
      - {series: 'fedrelay_peer_health{peer="stuck.example", state="stuck"}', values: 1x40}
      - {series: 'fedrelay_peer_breaker{peer="paused.example", state="closed"}', values: 0x40}
      - {series: 'fedrelay_peer_state{peer="paused.example", state="paused"}', values: 1x40}
    alert_rule_test:
      - {eval_time: 29m, alertname: FedrelayPeerUnreachable}
      - eval_time: 31m
        alertname: FedrelayPeerUnreachable
        exp_alerts:
          - exp_labels: {severity: ticket, peer: b.example, state: closed}
            exp_annotations:
              summary: "b.example cannot be reached, though no message waits for it yet."
              runbook: runbook.md#fedrelaypeerunreachable

  - name: a message waits for over an hour
    interval: 1m
    input_series:
      - {series: 'fedrelay_peer_oldest_queued_age_seconds{peer="b.example"}', values: 0+60x80}
    alert_rule_test:
      - {eval_time: 60m, alertname: FedrelayBacklogOld}
      - eval_time: 70m
        alertname: FedrelayBacklogOld
        exp_alerts:
          - exp_labels: {severity: ticket, peer: b.example}
            exp_annotations:
              summary: "A message has waited 1h 10m 0s for b.example."
              runbook: runbook.md#fedrelaybacklogold

  - name: dead letters appear, and are replayed
    interval: 1m
    input_series:
      - {series: 'fedrelay_peer_dead_letters{peer="b.example"}', values: 0 7x9 0x5}
    alert_rule_test:
      - eval_time: 7m
        alertname: FedrelayDeadLetters
        exp_alerts:
          - exp_labels: {severity: ticket, peer: b.example}
            exp_annotations:
              summary: "Dead letters for b.example: 7."
              runbook: runbook.md#fedrelaydeadletters
      - {eval_time: 12m, alertname: FedrelayDeadLetters}

  - name: a full queue pages, and an application's mistakes do not
    interval: 1m
    input_series:
      - {series: 'fedrelay_api_calls_total{procedure="Send", reason="QUEUE_FULL"}', values: 0+10x15}
      - {series: 'fedrelay_api_calls_total{procedure="Send", reason="INVALID"}', values: 0+10x15}
    alert_rule_test:
      - {eval_time: 4m, alertname: FedrelayWritesRefused}
      - eval_time: 10m
        alertname: FedrelayWritesRefused
        exp_alerts:
          - exp_labels: {severity: page, reason: QUEUE_FULL}
            exp_annotations:
              summary: "Applications are being refused with QUEUE_FULL."
              runbook: runbook.md#fedrelaywritesrefused

  - name: stores of both kinds are damaged
    interval: 1m
    input_series:
      - {series: 'fedrelay_peer_state{peer="b.example", state="quarantined"}', values: 0 1}
      - {series: 'fedrelay_collection_state{collection="profiles", state="quarantined"}', values: 0 1}
    alert_rule_test:
      - {eval_time: 0m, alertname: FedrelayStoreQuarantined}
      - eval_time: 1m
        alertname: FedrelayStoreQuarantined
        exp_alerts:
          - exp_labels: {severity: page, peer: b.example, state: quarantined}
            exp_annotations:
              summary: "The store of b.example is damaged."
              runbook: runbook.md#fedrelaystorequarantined
          - exp_labels: {severity: page, collection: profiles, state: quarantined}
            exp_annotations:
              summary: "The store of profiles is damaged."
              runbook: runbook.md#fedrelaystorequarantined

  - name: a recovery outlasts its timeout
    interval: 1m
    input_series:
      - {series: 'fedrelay_collection_state{collection="profiles", state="recovering"}', values: 1x30}
    alert_rule_test:
      - {eval_time: 16m, alertname: FedrelayCollectionRecovering}
      - eval_time: 21m
        alertname: FedrelayCollectionRecovering
        exp_alerts:
          - exp_labels: {severity: page, collection: profiles, state: recovering}
            exp_annotations:
              summary: "profiles is still recovering, and refuses reads and puts."
              runbook: runbook.md#fedrelaycollectionrecovering

  - name: a lag that only grows, beside one that comes and goes
    interval: 1m
    input_series:
      - {series: 'fedrelay_collection_replication_lag{collection="profiles", member="b.example"}', values: 1+5x40}
      - {series: 'fedrelay_collection_replication_lag{collection="profiles", member="busy.example"}', values: 1+5x7 1+5x7 1+5x7 1+5x7 1+5x8}
      - {series: 'fedrelay_collection_replication_lag{collection="profiles", member="idle.example"}', values: 0x40}
    alert_rule_test:
      - {eval_time: 29m, alertname: FedrelayReplicationStalled}
      - eval_time: 35m
        alertname: FedrelayReplicationStalled
        exp_alerts:
          - exp_labels: {severity: ticket, collection: profiles, member: b.example}
            exp_annotations:
              summary: "b.example takes no changes of profiles."
              runbook: runbook.md#fedrelayreplicationstalled

  - name: commits turn slow
    interval: 1m
    input_series:
      - {series: 'fedrelay_commit_seconds_bucket{store="peers", le="0.256"}', values: 0+100x20 2000x20}
      - {series: 'fedrelay_commit_seconds_bucket{store="peers", le="4.096"}', values: 0+100x41}
      - {series: 'fedrelay_commit_seconds_bucket{store="peers", le="+Inf"}', values: 0+100x41}
    alert_rule_test:
      - {eval_time: 20m, alertname: FedrelaySlowDisk}
      - eval_time: 40m
        alertname: FedrelaySlowDisk
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: "One commit in a hundred takes over a second."
              runbook: runbook.md#fedrelayslowdisk

  - name: an incident is raised
    interval: 1m
    input_series:
      - {series: 'fedrelay_incidents{kind="rollback"}', values: 0 1}
      - {series: 'fedrelay_incidents{kind="capacity"}', values: 0 0}
    alert_rule_test:
      - {eval_time: 0m, alertname: FedrelayIncident}
      - eval_time: 1m
        alertname: FedrelayIncident
        exp_alerts:
          - exp_labels: {severity: ticket, kind: rollback}
            exp_annotations:
              summary: "An incident of the kind rollback is open."
              runbook: runbook.md#fedrelayincident

  - name: a problem lasts that the relay cannot get over
    interval: 1m
    input_series:
      - {series: 'fedrelay_problems{needs_person="true"}', values: 2x20}
      - {series: 'fedrelay_problems{needs_person="false"}', values: 5x20}
    alert_rule_test:
      - {eval_time: 14m, alertname: FedrelayNeedsAPerson}
      - eval_time: 16m
        alertname: FedrelayNeedsAPerson
        exp_alerts:
          - exp_labels: {severity: ticket, needs_person: "true"}
            exp_annotations:
              summary: "Problems that need a person: 2."
              runbook: runbook.md#fedrelayneedsaperson

  - name: the database restarts, and then stays away
    interval: 1m
    input_series:
      - {series: 'fedrelay_postgres_up', values: 1 0 1 0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: FedrelayPostgresDown}
      - eval_time: 6m
        alertname: FedrelayPostgresDown
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: "The relay cannot use its application's database."
              runbook: runbook.md#fedrelaypostgresdown

  - name: rows wait in the outbox
    interval: 1m
    input_series:
      - {series: 'fedrelay_postgres_lag_seconds{part="outbox"}', values: 600x15}
      - {series: 'fedrelay_postgres_lag_seconds{part="inbox"}', values: 2x15}
    alert_rule_test:
      - {eval_time: 9m, alertname: FedrelayPostgresBehind}
      - eval_time: 11m
        alertname: FedrelayPostgresBehind
        exp_alerts:
          - exp_labels: {severity: ticket, part: outbox}
            exp_annotations:
              summary: "The outbox in PostgreSQL is 10m 0s behind."
              runbook: runbook.md#fedrelaypostgresbehind
