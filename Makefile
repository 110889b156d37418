SINK ?= rabbitmq
PKG ?= ./...
TESTFLAGS ?=
GOLANGCI_LINT ?= golangci-lint

.PHONY: help build install servers test lint demo

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "  make %-8s %s\n", $$1, $$2 }' Makefile

build: ## Build bin/relay
	go build -trimpath -o bin/relay ./cmd/relay

install: ## Install relay into GOBIN, by default ~/go/bin
	go install -trimpath ./cmd/relay

servers: ## Install the servers that the tests start, if they are missing
	@go run ./internal/testenv/install

# Results depend on servers that Go's test cache cannot see, hence -count=1.
test: servers ## Run the tests on real servers, with the race detector
	go test -race -count=1 -timeout=20m $(TESTFLAGS) $(PKG)

lint: ## Run go vet and golangci-lint
	go vet ./...
	$(GOLANGCI_LINT) run ./...

demo: ## Kill a relay mid-stream and count what arrives; SINK=kafka for Kafka
	@go run ./examples/demo -sink '$(SINK)'
