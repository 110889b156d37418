// Package consumers tests the RabbitMQ and Kafka consumers on real servers, mostly as
// processes that can be killed. It holds only tests.
package consumers
