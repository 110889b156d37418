PKG ?= ./...
TESTFLAGS ?=
GOLANGCI_LINT ?= golangci-lint
DURATION ?= 2m

# As the relay is packaged, so that all builds but the race detector's share what they compile.
export CGO_ENABLED := 0
export GOFLAGS := $(shell go env GOFLAGS) -trimpath

# These need libraries that the product's own go.mod stays free of.
side_modules := bench test/cloudevents test/compat
# Tests often wait for a server, which leaves room for one more.
packages_at_once := $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)
# Results depend on servers that Go's test cache cannot see, hence -count=1.
go_test := go test -count=1 -timeout=20m $(TESTFLAGS)

.PHONY: help build install servers demo dev test test-faults test-compat test-browser test-examples test-interop \
	chaos bench docs lint lint-examples tidy

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' Makefile

build: ## Build bin/relay
	go build -o bin/relay ./cmd/relay

install: ## Install relay into GOBIN, by default ~/go/bin
	go install ./cmd/relay

servers: ## Install the servers that the tests start, if they are missing
	@go run ./internal/testenv/install

demo: ## Kill the relay and billing mid-stream, and count double charges; takes SINK=kafka and BILLING=python
	@$(if $(filter python,$(BILLING)),$(MAKE) --silent -C clients/python build)
	@go run ./examples/demo -sink '$(or $(SINK),rabbitmq)' -billing '$(or $(BILLING),go)'

dev: ## Run a stack with traffic and dead letters, to look at the dashboard
	@go run ./examples/dev

test: servers ## Run the tests on real servers, with the race detector
	CGO_ENABLED=1 $(go_test) -race -p $(packages_at_once) $(PKG)

test-faults: servers ## Run the slow fault tests, and more seeds of the simulation
	$(go_test) -tags faults ./test/faults ./test/consumers ./test/sinks ./sinks/sqs
	$(go_test) ./internal/engine -run TestSimulation -schedules 3000

test-compat: servers ## Compare with the last release, and upgrade from it
	cd test/compat && $(go_test) -tags compat .

test-browser: servers ## Test the dashboard in headless Chromium
	$(go_test) -tags browser -run Browser ./internal/dashboard

test-examples: servers ## Test the Python and Node packages and the Java example
	$(MAKE) -C examples test

test-interop: servers ## Compare with real Debezium, and read CloudEvents with the official SDK
	$(go_test) -tags debezium -run AgainstDebezium ./internal/adopt
	cd test/cloudevents && $(go_test) .

chaos: ## Break everything at random and audit the result; takes DURATION, SEED, SINK, TENANTS and TRANSACTIONS
	@go run ./test/chaos -duration '$(DURATION)' -seed '$(SEED)' -sink '$(SINK)' -tenants '$(or $(TENANTS),0)' -transactions '$(or $(TRANSACTIONS),0)'

bench: ## Measure the relay beside its peers; QUICK=1 for the targets alone
	go -C bench run . $(if $(QUICK),-quick) $(BENCHFLAGS)

docs: ## Write docs/reference.md from the commands and settings
	go test -count=1 ./cmd/relay -run TestTheReferenceIsCurrent -update

lint: ## Run golangci-lint, which includes go vet, and check that the modules are tidy
	set -e; for module in . $(side_modules); do (cd $$module; $(GOLANGCI_LINT) run --allow-serial-runners ./...; go mod tidy -diff); done

lint-examples: ## Lint and type-check the Python and Node packages and the Java example
	$(MAKE) -C examples lint

tidy: ## Tidy every module
	set -e; for module in . $(side_modules); do go -C $$module mod tidy; done
