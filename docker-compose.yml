# A playground, with well-known passwords and ports on loopback only.
#
#   docker compose up --build                   orders flow to RabbitMQ
#   docker compose --profile kafka up --build   and to Kafka as well
name: outbox-relay

x-database-url: &database-url postgres://shop:shop@postgres:5432/shop?sslmode=disable

# Signs you in to the dashboards, at http://127.0.0.1:9464 and :9465.
x-admin-token: &admin-token playground-admin-token

x-migrated: &migrated
  migrate:
    condition: service_completed_successfully

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: shop
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      # Over TCP, because the image first runs a setup server on a socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=shop]
      interval: 2s
      retries: 60

  rabbitmq:
    image: rabbitmq:4-management
    hostname: rabbitmq
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
    # These bind the queue "orders", so that the example's messages have a route.
    volumes:
      - ./examples/compose/rabbitmq.conf:/etc/rabbitmq/conf.d/20-outbox.conf:ro
      - ./examples/compose/rabbitmq-definitions.json:/etc/rabbitmq/definitions.json:ro

  migrate:
    build: .
    command: [migrate]
    environment:
      RELAY_DATABASE_URL: *database-url
    depends_on:
      postgres:
        condition: service_healthy

  # The relay waits for its broker by itself.
  relay:
    build: .
    environment:
      RELAY_DATABASE_URL: *database-url
      RELAY_ADMIN_TOKEN: *admin-token
      RELAY_SINK: rabbitmq
      RELAY_RABBITMQ_URL: amqp://guest:guest@rabbitmq:5672/
    ports: ["127.0.0.1:9464:9464"]
    depends_on:
      <<: *migrated
      rabbitmq:
        condition: service_started

  orders: &orders
    build:
      context: .
      target: orders
    environment:
      DATABASE_URL: *database-url
    restart: on-failure
    depends_on: *migrated

  kafka:
    profiles: [kafka]
    image: &kafka-image apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INTERNAL://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
    ports: ["127.0.0.1:9092:9092"]

  # The tool retries for a minute while the broker starts.
  kafka-topic:
    profiles: [kafka]
    image: *kafka-image
    command: /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092 --create --if-not-exists --topic orders --partitions 6
    depends_on: [kafka]

  relay-kafka:
    profiles: [kafka]
    build: .
    environment:
      RELAY_DATABASE_URL: *database-url
      RELAY_ADMIN_TOKEN: *admin-token
      RELAY_DESTINATION: kafka
      RELAY_SINK: kafka
      RELAY_KAFKA_BROKERS: kafka:19092
    ports: ["127.0.0.1:9465:9464"]
    depends_on:
      <<: *migrated
      kafka-topic:
        condition: service_completed_successfully

  orders-kafka:
    <<: *orders
    profiles: [kafka]
    command: [-destination=kafka]
