package main

import (
	"context"
	"fmt"
	"log"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/test/internal/audit"
)

// plant is a fault of the product, put there on purpose, and the violation that must show it.
type plant struct {
	name string
	want audit.Kind
	edit *edit
}

var plants = []plant{
	{"mark before the confirm", audit.Lost, &edit{
		"sinks/rabbitmq/round.go",
		// A lost link can end a publish before its wait does, so both count as confirms.
		"case !f.answered():",
		"case !f.answered() || f.channel.IsClosed(): *f.result = sinks.Result{Outcome: sinks.Confirmed}; case false:",
	}},
	{"ignore returns", audit.Lost, &edit{
		"sinks/rabbitmq/round.go",
		"returned[r.MessageId] = r.ReplyText",
		"_ = r",
	}},
	{"pipeline a key on RabbitMQ", audit.Overtook, &edit{
		"sinks/rabbitmq/rabbitmq.go",
		"var _ sinks.Sink = (*Sink)(nil)",
		"func (*Sink) PipelinesKeys() bool { return true }",
	}},
	{"advance the floor past an open writer", audit.Reordered, &edit{
		"internal/engine/floor.go",
		"f.observe(s.LastSeq, s.Writers)",
		"f.observe(s.LastSeq, nil)",
	}},
	{"claim the inbox outside the transaction", audit.NoEffect, &edit{
		"internal/inboxdb/driver.go",
		"batch.Queue(sql, args...).QueryRow(func(row pgx.Row) error { return row.Scan(dest) })",
		"if err := d.QueryRow(ctx, sql, args...).Scan(dest); err != nil { return nil, err }",
	}},
	{"take a key's next message too early", audit.EffectReordered, &edit{
		"migrations/inbox/0003_ready.sql",
		"is_first boolean := digest IS NULL OR",
		"is_first boolean := true OR",
	}},
}

// checkPlanted runs one short scenario on the sound product, which must pass,
// and then on each broken one.
func checkPlanted(ctx context.Context, o options) (summary string, passed bool, err error) {
	servers, err := startServers(ctx, "rabbitmq")
	if err != nil {
		return "", false, err
	}
	defer servers.close()
	control, err := tryPlant(ctx, servers, o.seed, plant{name: "nothing"})
	if err != nil {
		return "", false, err
	} else if !control.passed() {
		return "with nothing planted: " + control.String(), false, nil
	}
	var missed []string
	for _, p := range plants {
		result, err := tryPlant(ctx, servers, o.seed, p)
		if err != nil {
			return "", false, fmt.Errorf("%s: %w", p.name, err)
		}
		if n := result.kinds()[p.want]; n > 0 {
			log.Printf("caught %q: %d %s", p.name, n, p.want)
		} else {
			missed = append(missed, p.name)
		}
	}
	summary = fmt.Sprintf("caught %d of %d planted faults", len(plants)-len(missed), len(plants))
	if len(missed) > 0 {
		summary += "; missed: " + strings.Join(missed, ", ")
	}
	return summary, len(missed) == 0, nil
}

func tryPlant(ctx context.Context, s *servers, seed uint64, p plant) (*result, error) {
	log.Printf("planting: %s", p.name)
	binaries, err := build(ctx, p.edit)
	if err != nil {
		return nil, err
	}
	defer binaries.Close()
	sc := scenario{
		binaries: binaries.Dir(), seed: seed, duration: 12 * time.Second, rate: 300, unsendableOneIn: 60, lostAfter: time.Minute,
		tracks: [][]fault{{{kind: kind{drop, allNodes}, pause: 6 * time.Second, length: 3 * time.Second}}},
	}
	if p.edit != nil {
		sc.expected, sc.lostAfter = true, 4*time.Second
	}
	return s.run(ctx, sc)
}
