# The Java example, and the tests of all languages together. Needs Python 3.11,
# Node 20, Java 17 and Maven, and installs the libraries below the repository.
TESTFLAGS ?=
repository := $(CURDIR)/java/.m2
MVN := mvn --batch-mode --quiet --file java/pom.xml -Dmaven.repo.local='$(repository)'

jar := java/target/example.jar
released := ../test/languages/.released

.PHONY: build test lint released
.DELETE_ON_ERROR:

build: $(jar)

test: build released
	$(MAKE) -C ../clients test
	$(MVN) test
	go test -tags examples -count=1 -p 1 $(TESTFLAGS) ../test/workers ../test/languages

# The jar is compiled with -Xlint:all -Werror.
lint: $(jar)
	$(MAKE) -C ../clients lint
	$(MVN) checkstyle:check

$(jar): java/pom.xml $(wildcard java/src/*/java/example/*.java)
	$(MVN) -DskipTests package
	touch $@

# The modules that users copied from the first release.
released: $(jar)
	mkdir -p $(released)
	git -C .. archive 0009235 examples | tar -x -C $(released) --strip-components 1
	ln -sfn '$(repository)' $(released)/java/.m2
	$(MAKE) -C $(released) build
