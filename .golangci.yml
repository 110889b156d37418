version: "2"

run:
  build-tags: [browser, compat, debezium, examples, faults]

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - makezero
    - nilnesserr
    - nolintlint
    - rowserrcheck
    - unconvert
    - wastedassign
  exclusions:
    presets:
      - std-error-handling

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
