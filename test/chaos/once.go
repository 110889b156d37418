package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/wait"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/test/internal/audit"
)

const (
	mostOnceFaults = 2000
	// timePerFault only bounds a run that is stuck.
	timePerFault = 7 * time.Second
	// plantedFaults are enough that some come between a commit and its mark.
	plantedFaults = 12
)

var (
	holderKinds = []kind{
		{kill, theHolder}, {killUnmarked, theHolder}, {killInFlight, theHolder}, {restart, theHolder}, {freeze, theHolder},
		{reset, theHolder}, {drop, theHolder}, {delayBroker, theHolder}, {dropBroker, theHolder}, {dropDatabase, theHolder},
	}
	ignoreReceipts = plant{"ignore the last receipt", audit.Repeated, &edit{"internal/outboxdb/hold.go", "range receipt.Rows {", "range receipt.Rows[:0] {"}}
)

// onceSchedule has many short faults for the one relay that sends, and a few that outlast its claim.
func onceSchedule(seed uint64, duration time.Duration) [][]fault {
	random := rand.New(rand.NewPCG(seed, 5))
	holder := track(random, holderKinds, 0, 200*time.Millisecond, 2*duration)
	for i := range holder {
		if holder[i].length = (holder[i].length / 30).Round(time.Millisecond); i%40 == 20 {
			holder[i].kind, holder[i].length = []kind{{freeze, theHolder}, {delayBroker, theHolder}}[i/40%2], claimTimeout+time.Second
		}
	}
	return [][]fault{
		holder,
		track(random, serverKinds, 2, 40*time.Second, duration),
		track(random, []kind{{replay, theOutbox}}, 0, 10*time.Second, 4*duration),
	}
}

// checkOnce runs the sound product, and then one with a planted fault, which must be caught.
func checkOnce(ctx context.Context, o options) (summary string, passed bool, err error) {
	servers, err := startServers(ctx, "kafka")
	if err != nil {
		return "", false, err
	}
	defer servers.close()
	try := func(p plant, faults int, tracks func(uint64, time.Duration) [][]fault) (*result, error) {
		binaries, err := build(ctx, p.edit)
		if err != nil {
			return nil, err
		}
		defer binaries.Close()
		duration := patience + time.Duration(faults)*timePerFault
		return servers.run(ctx, scenario{
			binaries: binaries.Dir(), seed: o.seed, duration: duration, rate: o.rate, onceFaults: faults,
			tracks: tracks(o.seed, duration), unsendableOneIn: 1000, expected: p.edit != nil,
		})
	}
	sound, err := try(plant{}, o.transactions, onceSchedule)
	if err != nil {
		return "", false, err
	}
	summary = fmt.Sprintf("kafka with transactions: %d committed, %d replayed, %d faults, %d takeovers, %d of them between a commit and its mark, %d duplicates, %d violations",
		sound.Committed, sound.Replayed, sound.faults, sound.takeovers, sound.recoveries, sound.Duplicates, len(sound.Violations))
	if !sound.passed() {
		return summary, false, nil
	}
	log.Printf("planting: %s", ignoreReceipts.name)
	broken, err := try(ignoreReceipts, plantedFaults, func(uint64, time.Duration) [][]fault {
		return [][]fault{slices.Repeat([]fault{{kind: kind{killUnmarked, theHolder}, pause: 100 * time.Millisecond, length: 300 * time.Millisecond}}, plantedFaults)}
	})
	if err != nil {
		return "", false, err
	}
	caught := broken.kinds()[ignoreReceipts.want]
	return fmt.Sprintf("%s; planted to %s: %d duplicates", summary, ignoreReceipts.name, caught), caught > 0, nil
}

var tookOver = regexp.MustCompile(`(?m)^.*?(\d{4}-\d\d-\d\dT[\d:.]+).*took over.*committed_but_unmarked\W+(\d+)`)

// awaitHolder returns the relay that last took over, as soon as the hold has been renewed
// and a claim is open. So each fault meets a relay at work.
func (r *run) awaitHolder(ctx context.Context) (holder int, err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for start := time.Now(); ; {
		var working bool
		err = r.db.QueryRow(ctx, `SELECT EXISTS (SELECT FROM outbox.lanes l JOIN pg_stat_activity a ON a.backend_xid = l.xmax
			WHERE l.lane = 0 AND a.datname = current_database() AND a.state = 'idle in transaction')
			AND EXISTS (SELECT FROM outbox.lanes WHERE renewed_at > $1)`, start).Scan(&working)
		if working {
			break
		}
		if wait.For(ctx, 10*time.Millisecond) != nil {
			return 0, errors.Join(errors.New("no relay is sending"), err)
		}
	}
	var latest string
	for i, c := range r.clients {
		if all := tookOver.FindAllStringSubmatch(c.Log(), -1); len(all) > 0 && all[len(all)-1][1] > latest {
			holder, latest = i, all[len(all)-1][1]
		}
	}
	return holder, nil
}

func (r *run) drainOutbox(ctx context.Context) error {
	return await(ctx, func(ctx context.Context) error {
		var unsent int
		err := r.db.QueryRow(ctx, `SELECT count(*) FROM outbox.messages WHERE status NOT IN ('sent', 'discarded')`).Scan(&unsent)
		if err == nil && unsent > 0 {
			err = fmt.Errorf("the healed system has %d rows unsent", unsent)
		}
		return err
	})
}

func (r *run) judgeOnce(ctx context.Context, failure error) (*result, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	evidence, _, err := r.gather(ctx)
	if err != nil {
		return nil, err
	}
	if evidence.Deliveries, err = r.cluster.(kafkaCluster).readCommitted(ctx, r.name); err != nil {
		return nil, err
	}
	v := &result{RunVerdict: audit.JudgeOnce(evidence), faults: len(r.history.lines), failure: failure}
	for _, c := range r.clients {
		for _, line := range tookOver.FindAllStringSubmatch(c.Log(), -1) {
			if v.takeovers++; line[2] != "0" {
				v.recoveries++
			}
		}
		if strings.Contains(c.Log(), "may be sent twice") {
			v.failure = errors.Join(v.failure, errors.New(c.name+" missed a receipt that was not lost"))
		}
	}
	if v.faults < r.onceFaults || v.Arrived == 0 {
		v.failure = errors.Join(v.failure, fmt.Errorf("there were only %d faults and %d arrivals", v.faults, v.Arrived))
	}
	if err := errors.Join(v.Err(), v.failure); err != nil && !r.expected {
		log.Print(err)
	}
	return v, nil
}

// readCommitted reads a whole topic, as a consumer that is new to it does.
func (k kafkaCluster) readCommitted(ctx context.Context, topic string) (deliveries []audit.Delivery, err error) {
	client, err := kgo.NewClient(kgo.SeedBrokers(k[0].Addr(), k[1].Addr(), k[2].Addr()),
		kgo.ConsumeTopics(topic), kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.KeepControlRecords())
	if err != nil {
		return nil, err
	}
	defer client.Close()
	var ends kadm.ListedOffsets
	if err := await(ctx, func(ctx context.Context) (err error) {
		ends, err = kadm.NewClient(client).ListEndOffsets(ctx, topic)
		return errors.Join(err, ends.Error())
	}); err != nil {
		return nil, err
	}
	next := map[int32]int64{}
	for partition, end := range ends[topic] {
		for next[partition] < end.Offset {
			fetches := client.PollFetches(ctx)
			if err := fetches.Err(); err != nil {
				return nil, fmt.Errorf("read partition %d from %d to %d: %w", partition, next[partition], end.Offset, err)
			}
			for record := range fetches.RecordsAll() {
				if next[record.Partition] = record.Offset + 1; !record.Attrs.IsControl() {
					deliveries = append(deliveries, deliveryOf(record))
				}
			}
		}
	}
	return deliveries, nil
}

func deliveryOf(record *kgo.Record) audit.Delivery {
	headers := map[string]string{}
	for _, h := range record.Headers {
		headers[h.Key] = string(h.Value)
	}
	return audit.Delivery{
		Arrival: audit.Arrival{ID: headers[sinks.HeaderID], Key: string(record.Key), Digest: sha256.Sum256(record.Value)},
		At:      record.Timestamp.Add(time.Millisecond), // which it has rounded down
		Replay:  headers[sinks.HeaderReplay],
	}
}
