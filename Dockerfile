FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
# For `relay version`, since .git is not copied.
ARG VERSION=""
RUN CGO_ENABLED=0 go build -trimpath -ldflags "-X main.version=$VERSION" -o /out/ ./cmd/relay ./examples/orders

FROM scratch AS base
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532

# The example service, for docker-compose.yml.
FROM base AS orders
COPY --from=build /out/orders /usr/local/bin/orders
ENTRYPOINT ["/usr/local/bin/orders"]

FROM base AS relay
COPY --from=build /out/relay /usr/local/bin/relay
# Probes, scrapes and visits to the dashboard come from outside the container.
ENV RELAY_HTTP_ADDR=:9464
EXPOSE 9464
ENTRYPOINT ["/usr/local/bin/relay"]
CMD ["run"]
