# Alerts for relays that are scraped as the job "fedrelay". Each has a section in
# docs/runbook.md, and a case in alerts_test.yml. The severity "page" means that
# traffic has stopped, and "ticket" that it can wait for the morning.
groups:
  - name: fedrelay
    rules:
      - alert: FedrelayDown
        expr: up{job="fedrelay"} == 0 or absent(up{job="fedrelay"})
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "The relay cannot be scraped."
          runbook: runbook.md#fedrelaydown

      - alert: FedrelayRestarting
        expr: changes(process_start_time_seconds{job="fedrelay"}[30m]) >= 3
        labels: {severity: page}
        annotations:
          summary: "The relay has restarted {{ $value }} times in half an hour."
          runbook: runbook.md#fedrelayrestarting

      # Somebody chose a pause. FedrelayBacklogOld reminds them of it.
      - alert: FedrelayPeerStuck
        expr: fedrelay_peer_health{state="stuck"} == 1 unless ignoring (state) fedrelay_peer_state{state="paused"} == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Messages to or from {{ $labels.peer }} are not moving."
          runbook: runbook.md#fedrelaypeerstuck

      # A breaker goes between open and half-open for as long as its peer is away.
      - alert: FedrelayPeerUnreachable
        expr: |-
          fedrelay_peer_breaker{state="closed"} == 0
          unless ignoring (state) fedrelay_peer_health{state="stuck"} == 1
          unless ignoring (state) fedrelay_peer_state{state="paused"} == 1
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.peer }} cannot be reached, though no message waits for it yet."
          runbook: runbook.md#fedrelaypeerunreachable

      - alert: FedrelayBacklogOld
        expr: fedrelay_peer_oldest_queued_age_seconds > 3600
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "A message has waited {{ $value | humanizeDuration }} for {{ $labels.peer }}."
          runbook: runbook.md#fedrelaybacklogold

      - alert: FedrelayDeadLetters
        expr: fedrelay_peer_dead_letters > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "Dead letters for {{ $labels.peer }}: {{ $value }}."
          runbook: runbook.md#fedrelaydeadletters

      - alert: FedrelayWritesRefused
        expr: |-
          sum without (procedure) (rate(fedrelay_api_calls_total{reason=~"QUEUE_FULL|COLLECTION_FULL|DISK_FULL"}[5m])) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Applications are being refused with {{ $labels.reason }}."
          runbook: runbook.md#fedrelaywritesrefused

      - alert: FedrelayStoreQuarantined
        expr: fedrelay_peer_state{state="quarantined"} == 1 or fedrelay_collection_state{state="quarantined"} == 1
        labels: {severity: page}
        annotations:
          summary: "The store of {{ $labels.peer }}{{ $labels.collection }} is damaged."
          runbook: runbook.md#fedrelaystorequarantined

      # Past the default recovery_timeout, when it would have ended by itself.
      - alert: FedrelayCollectionRecovering
        expr: fedrelay_collection_state{state="recovering"} == 1
        for: 20m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.collection }} is still recovering, and refuses reads and puts."
          runbook: runbook.md#fedrelaycollectionrecovering

      # Under steady writes the lag may never be zero, but it does go down.
      - alert: FedrelayReplicationStalled
        expr: fedrelay_collection_replication_lag > 0 and resets(fedrelay_collection_replication_lag[10m]) == 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.member }} takes no changes of {{ $labels.collection }}."
          runbook: runbook.md#fedrelayreplicationstalled

      - alert: FedrelaySlowDisk
        expr: histogram_quantile(0.99, sum without (store) (rate(fedrelay_commit_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "One commit in a hundred takes over a second."
          runbook: runbook.md#fedrelayslowdisk

      - alert: FedrelayIncident
        expr: fedrelay_incidents > 0
        labels: {severity: ticket}
        annotations:
          summary: "An incident of the kind {{ $labels.kind }} is open."
          runbook: runbook.md#fedrelayincident

      # What "fedrelay status --check" says. It catches whatever the others do not.
      - alert: FedrelayNeedsAPerson
        expr: fedrelay_problems{needs_person="true"} > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Problems that need a person: {{ $value }}."
          runbook: runbook.md#fedrelayneedsaperson

      - alert: FedrelayPostgresDown
        expr: fedrelay_postgres_up == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "The relay cannot use its application's database."
          runbook: runbook.md#fedrelaypostgresdown

      - alert: FedrelayPostgresBehind
        expr: fedrelay_postgres_lag_seconds > 300
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "The {{ $labels.part }} in PostgreSQL is {{ $value | humanizeDuration }} behind."
          runbook: runbook.md#fedrelaypostgresbehind
