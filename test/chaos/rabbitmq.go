package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

type rabbitMQCluster []*testenv.RabbitMQ

func startRabbitMQ(ctx context.Context, s *servers) (cluster, error) {
	started, err := testenv.StartRabbitMQCluster(ctx)
	if err != nil {
		return nil, err
	}
	r := rabbitMQCluster(started)
	for client := range clients {
		for node := range nodes {
			if s.brokerLinks[client][node], err = s.link(r[node].Addr()); err != nil {
				r.close()
				return nil, err
			}
		}
	}
	return r, nil
}

func (r rabbitMQCluster) node(i int) victim { return r[i] }
func (r rabbitMQCluster) log(i int) string  { return r[i].Log() }
func (r rabbitMQCluster) variable() string  { return "RELAY_RABBITMQ_URL" }

// The heartbeat is short enough that a frozen consumer loses its turn and wakes as a rival.
func (r rabbitMQCluster) address(link *testenv.Proxy) string {
	return "amqp://guest:guest@" + link.Addr() + "/?heartbeat=3"
}

func (r rabbitMQCluster) addStream(ctx context.Context, name string, queues ...string) error {
	_, err := r[0].API(ctx, http.MethodPut, "exchanges/%2F/outbox", `{"type": "topic", "durable": true}`)
	for _, queue := range queues {
		_, queueErr := r[0].API(ctx, http.MethodPut, "queues/%2F/"+queue,
			`{"durable": true, "arguments": {"x-queue-type": "quorum", "x-single-active-consumer": true}}`)
		_, bindingErr := r[0].API(ctx, http.MethodPost, "bindings/%2F/e/outbox/q/"+queue, `{"routing_key": "`+name+`"}`)
		err = errors.Join(err, queueErr, bindingErr)
	}
	return err
}

func (r rabbitMQCluster) leader(ctx context.Context, stream string) (int, error) {
	var answer string
	var err error
	for _, node := range r {
		if answer, err = node.API(ctx, http.MethodGet, "queues/%2F/"+stream, ""); err == nil {
			break
		}
	}
	if err != nil {
		return 0, err
	}
	var queue struct {
		Leader  string
		Members []string
	}
	if err := json.Unmarshal([]byte(answer), &queue); err != nil {
		return 0, err
	}
	for i := range r {
		if queue.Leader == testenv.RabbitMQNodeName(i) && len(queue.Members) == nodes {
			return i, nil
		}
	}
	return 0, fmt.Errorf("the queue has no leader, or not %d members: %s", nodes, answer)
}

// backlog leaves out what a consumer has been handed.
func (r rabbitMQCluster) backlog(ctx context.Context, _, name string) (int64, error) {
	conn, err := amqp.Dial(r[0].URL())
	if err != nil {
		return 0, err
	}
	hangUp := func() { _ = conn.CloseDeadline(time.Now().Add(time.Second)) }
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()
	channel, err := conn.Channel()
	if err != nil {
		return 0, err
	}
	queue, err := channel.QueueDeclarePassive(name, true, false, false, false, nil)
	return int64(queue.Messages), err
}

func (r rabbitMQCluster) close() {
	for _, node := range r {
		node.Close()
	}
}
