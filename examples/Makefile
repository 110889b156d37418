# The Python, TypeScript and Java examples. Needs Python 3.11, Node 20, Java 17
# and Maven, and installs the libraries into the examples' own folders.
PYTHON ?= python3
TESTFLAGS ?=
MVN := mvn --batch-mode --quiet --file java/pom.xml -Dmaven.repo.local='$(CURDIR)/java/.m2'

venv := python/.venv/installed
node_modules := typescript/node_modules/.package-lock.json
script := typescript/dist/bank.js
jar := java/target/example.jar

.PHONY: build test lint python typescript java
.DELETE_ON_ERROR:

build: python typescript java
python: $(venv)
typescript: $(script)
java: $(jar)

test: build
	cd python && .venv/bin/python -m unittest
	cd typescript && npm test
	$(MVN) test
	go test -tags examples -count=1 $(TESTFLAGS) ../test/languages

# The jar is compiled with -Xlint:all -Werror.
lint: $(venv) $(node_modules) $(jar)
	cd python && .venv/bin/ruff check && .venv/bin/ruff format --check && .venv/bin/mypy --strict .
	cd typescript && npm run lint
	$(MVN) checkstyle:check
	go vet -tags examples ../test/languages

$(venv): python/requirements.txt python/requirements-lint.txt
	$(PYTHON) -m venv python/.venv
	python/.venv/bin/pip install --quiet --disable-pip-version-check --no-compile $(addprefix -r ,$^)
	touch $@

$(node_modules): typescript/package.json typescript/package-lock.json
	cd typescript && npm ci --ignore-scripts --no-audit --no-fund

$(script): $(node_modules) typescript/tsconfig.json $(wildcard typescript/src/*.ts)
	cd typescript && npm run build

$(jar): java/pom.xml $(wildcard java/src/*/java/example/*.java)
	$(MVN) -DskipTests package
	touch $@
