version: "2"

run:
  tests: true

linters:
  # errcheck, govet, ineffassign, staticcheck and unused, and these:
  default: standard
  enable:
    - bidichk
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - exhaustive
    - gocheckcompilerdirectives
    - gochecknoinits
    - gocritic
    - godox
    - gosec
    - intrange
    - makezero
    - misspell
    - nilnesserr
    - nolintlint
    - reassign
    - sloglint
    - unconvert
    - usestdlibvars
    - usetesting
    - wastedassign
  settings:
    errcheck:
      exclude-functions:
        # Nothing can be done about a failed diagnostic, or a failed close after reading.
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
        - (io.Closer).Close
        - (io.ReadCloser).Close
        - (*github.com/cockroachdb/pebble/v2.Batch).Close
        - (*github.com/cockroachdb/pebble/v2.Snapshot).Close
        - (*github.com/cockroachdb/pebble/v2/sstable.Reader).Close
        - (*github.com/jackc/pgx/v5.Conn).Close
        - (net.Conn).Close
        - (net.Listener).Close
        - (net.PacketConn).Close
    exhaustive:
      default-signifies-exhaustive: true
    gosec:
      excludes:
        - G104 # errcheck has this.
        - G115 # Every conversion between integer types; bounds are checked where input is read.
        - G304 # Opening the files that an operator names is the job.
    nolintlint:
      require-explanation: true
      require-specific: true
    sloglint:
      no-global: default
      static-msg: true
    usetesting:
      context-background: false
  exclusions:
    generated: strict
    rules:
      - path: _test\.go|^internal/postgres/pgtest/
        linters: [gosec]

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/fedrelay/fedrelay

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
