# The Python and Node packages. Each is built, installed outside the checkout, and tested there.
.PHONY: build test lint

build test lint:
	$(MAKE) -C python $@
	$(MAKE) -C node $@
