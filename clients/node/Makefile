modules := node_modules/.package-lock.json
tarball := outbox-relay-0.1.0.tgz

.PHONY: build test lint
.DELETE_ON_ERROR:

build: $(tarball) test/generated/client.js

# In a folder outside the checkout, where "outbox-relay" can only be the tarball.
test: build
	set -e; app=$$(mktemp -d); trap 'rm -rf "$$app"' EXIT; \
	cp -R test/. node_modules "$$app"; echo '{"type": "module"}' >"$$app/package.json"; \
	mkdir "$$app/node_modules/outbox-relay"; tar -xzf $(tarball) -C "$$app/node_modules/outbox-relay" --strip-components 1; \
	npx tsc --noEmit --strict --skipLibCheck --module nodenext --target es2022 "$$app/types.ts"; \
	go run ../../test/withdb node --test --test-timeout=300000 "$$app/client.test.js"

lint: $(modules)
	npm run lint

$(modules): package.json package-lock.json
	npm ci --ignore-scripts --no-audit --no-fund

$(tarball): $(modules) tsconfig.json $(wildcard src/*.ts)
	npm pack --silent

# Only migrations need the schema engine, which Prisma would otherwise download.
test/generated/client.js: $(modules) test/schema.prisma
	PRISMA_SCHEMA_ENGINE_BINARY=/usr/bin/false CHECKPOINT_DISABLE=1 npx prisma generate --no-hints --schema test/schema.prisma
