PYTHON ?= python3
TESTFLAGS ?=
pip := .venv/bin/pip --quiet --disable-pip-version-check
example := ../../examples/payments/billing.py
sources := pyproject.toml $(shell find -L src -type f -not -path '*/__pycache__/*')

.PHONY: build test lint
.DELETE_ON_ERROR:

build: .venv/packaged

# The tests see only the wheel, since src is not on their path.
test: build
	go run ../../test/withdb .venv/bin/pytest --quiet $(TESTFLAGS) tests

lint: .venv/installed
	.venv/bin/ruff check --config pyproject.toml . $(example)
	.venv/bin/ruff format --check --config pyproject.toml . $(example)
	MYPYPATH=src .venv/bin/mypy --explicit-package-bases src $(example)

.venv/installed: requirements-test.txt
	$(PYTHON) -m venv .venv
	$(pip) install --no-compile -r $<
	touch $@

.venv/packaged: .venv/installed $(sources)
	rm -rf dist
	$(pip) wheel --no-build-isolation --no-deps --wheel-dir dist .
	$(pip) install --force-reinstall --no-deps dist/*.whl
	touch $@
