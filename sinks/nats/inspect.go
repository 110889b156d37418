package nats

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// shortWindow is a duplicate window that a relay's restart may outlast.
const shortWindow = time.Minute

type streamInfo struct {
	Config struct {
		Storage, Retention, Discard string
		Sealed                      bool
		NoAck                       bool          `json:"no_ack"`
		Replicas                    int           `json:"num_replicas"`
		MaxMessages                 int64         `json:"max_msgs"`
		MaxBytes                    int64         `json:"max_bytes"`
		MaxPerSubject               int64         `json:"max_msgs_per_subject"`
		DiscardNewPerSubject        bool          `json:"discard_new_per_subject"`
		MaxAge                      time.Duration `json:"max_age"`
		DuplicateWindow             time.Duration `json:"duplicate_window"`
		PersistMode                 string        `json:"persist_mode"`
	}
	State   struct{ Messages, Bytes int64 }
	Cluster *struct{ Name, Leader string }
}

type consumerInfo struct {
	Config struct {
		Filter  string   `json:"filter_subject"`
		Filters []string `json:"filter_subjects"`
	}
}

type report []sinks.Finding

func (r *report) add(severity sinks.Severity, check, fix, format string, args ...any) {
	*r = append(*r, sinks.Finding{Severity: severity, Check: check, Detail: fmt.Sprintf(format, args...), Fix: fix})
}

// Inspect logs in, finds each topic's stream and checks its settings. NATS
// shows the permission to publish only to a client that does.
func (s *Sink) Inspect(ctx context.Context, routes []sinks.Route) []sinks.Finding {
	var r report
	l, err := s.acquire(ctx)
	if err != nil {
		r.add(sinks.Failure, "login", loginFix(err), "%v", err)
		return r
	}
	defer s.idle.Put(l)
	defer l.cutWith(ctx)()
	r.add(sinks.Fine, "login", "", "NATS %s at %s, messages of up to %d bytes", l.conn.ConnectedServerVersion(), l.host, l.conn.MaxPayload())
	var subjects []string
	for _, route := range routes {
		if err := s.checkSubject(route.Topic); err != nil {
			r.add(sinks.Failure, "topic", "Rename it in the writer, and discard the rows that have it.", "%.80q: %v", route.Topic, err)
		} else if !slices.Contains(subjects, route.Topic) {
			subjects = append(subjects, route.Topic)
		}
	}
	switch err := s.inspectStreams(ctx, l, subjects, &r); {
	case errors.Is(err, errMayNotAsk):
		r.add(sinks.Warning, "jetstream", fmt.Sprintf("Let the user publish to %sSTREAM.NAMES, or a stream's outage costs its messages attempts. "+
			"Doctor also uses STREAM.INFO.* and CONSUMER.LIST.* beside it.", s.api), "the streams cannot be checked: %v", err)
	case err != nil:
		r.add(sinks.Failure, "jetstream", "Start the cluster's servers, a majority of which JetStream needs.", "%v", err)
	}
	return r
}

func loginFix(err error) string {
	switch {
	case errors.Is(err, errDisabled):
		return "Start the server with --jetstream and enable it for the account, or correct RELAY_NATS_DOMAIN."
	case errors.Is(err, errInbox):
		return "Let the user subscribe to _INBOX.>, or set RELAY_NATS_INBOX_PREFIX to what it may."
	case errors.Is(err, nats.ErrAuthorization), errors.Is(err, nats.ErrAuthExpired), errors.Is(err, nats.ErrAuthRevoked):
		return "Correct RELAY_NATS_USERNAME and RELAY_NATS_PASSWORD, or RELAY_NATS_TOKEN, RELAY_NATS_CREDS_FILE or RELAY_NATS_NKEY_FILE."
	default:
		return "Start the server, or correct RELAY_NATS_URL and the TLS settings."
	}
}

func (s *Sink) inspectStreams(ctx context.Context, l *link, subjects []string, r *report) error {
	if len(subjects) == 0 {
		all, err := s.askOne(ctx, l, question{subject: "STREAM.NAMES"})
		if err == nil && all.none() {
			r.add(sinks.Warning, "stream", "Create a stream for the topics' subjects. The relay creates none.", "the account has no stream")
		}
		return err
	}
	found, err := s.streamsOf(ctx, l, subjects)
	if err != nil {
		return err
	}
	streams := map[string][]string{}
	for _, subject := range subjects {
		switch a := found[subject]; {
		case a.err != nil:
			return a.err
		case a.none():
			r.add(sinks.Failure, "topic", "Create a stream for it, or add it to a stream's subjects.", "no stream takes the subject %.80q", subject)
		default:
			streams[a.Streams[0]] = append(streams[a.Streams[0]], subject)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(streams)) {
		if err := s.inspectStream(ctx, l, name, streams[name], r); err != nil {
			return err
		}
	}
	return nil
}

func (s *Sink) inspectStream(ctx context.Context, l *link, name string, subjects []string, r *report) error {
	info, err := s.askOne(ctx, l, question{subject: "STREAM.INFO." + name})
	if errors.Is(err, errUnavailable) || err == nil && info.Cluster != nil && info.Cluster.Name != "" && info.Cluster.Leader == "" {
		r.add(sinks.Failure, "stream", "Start the servers that hold it.", "stream %s is offline or has no leader", name)
		return nil
	}
	if err != nil {
		return err
	}
	before := len(*r)
	info.check(name, r)
	if info.Config.Retention == "interest" {
		if subjects, err = s.unconsumed(ctx, l, name, subjects); err != nil {
			return err
		}
		for _, subject := range subjects {
			r.add(sinks.Warning, "stream", "Create a durable consumer before the first message, or use limits retention.",
				"stream %s has interest retention and no consumer for %.80q, so it acknowledges those messages and drops them", name, subject)
		}
	}
	if c := info.Config; len(*r) == before {
		detail := fmt.Sprintf("stream %s stores on disk and drops copies for %s", name, c.DuplicateWindow)
		if c.MaxAge > 0 {
			detail += fmt.Sprintf("; messages expire after %s, read or not", c.MaxAge)
		}
		r.add(sinks.Fine, "stream", "", "%s", detail)
	}
	return nil
}

func (info streamInfo) check(name string, r *report) {
	c := info.Config
	add := func(found bool, severity sinks.Severity, detail, fix string) {
		if found {
			r.add(severity, "stream", fix, "stream %s %s", name, detail)
		}
	}
	add(c.Sealed, sinks.Failure, "is sealed", "Give its subjects to a new stream.")
	add(c.NoAck, sinks.Failure, "has no_ack set, so it confirms nothing", "Turn its acknowledgements on.")
	add(c.Storage == "memory", sinks.Warning, "is kept in memory, so a restart can lose confirmed messages", "Create it with file storage.")
	add(c.PersistMode == "async", sinks.Warning, "acknowledges before it writes, so a crash can lose confirmed messages", "Create it with the default persist mode.")
	add(c.Replicas < 2 && info.Cluster != nil && info.Cluster.Name != "", sinks.Warning, "has one replica, so it stops and may be lost with that server", "Give it three replicas.")
	add(c.Discard == "old" && (c.MaxMessages > 0 || c.MaxBytes > 0), sinks.Warning,
		"discards its oldest messages when it is full, read or not", "Set its discard policy to new, so that the outbox keeps what does not fit.")
	add(c.MaxPerSubject > 0 && !c.DiscardNewPerSubject, sinks.Warning,
		fmt.Sprintf("keeps only the last %d of a subject's messages, read or not", c.MaxPerSubject), "Set discard_new_per_subject, or remove that limit.")
	add(c.Discard == "new" && (nearly(info.State.Messages, c.MaxMessages) || nearly(info.State.Bytes, c.MaxBytes)), sinks.Warning,
		"is full or nearly so, and then pushes messages back", "Raise its limits, or let its consumers catch up.")
	add(c.DuplicateWindow < shortWindow, sinks.Warning,
		fmt.Sprintf("drops copies for only %s", c.DuplicateWindow), "Raise its duplicate window to 2m or more, or deduplicate by the header id.")
}

func nearly(used, limit int64) bool { return limit > 0 && used >= limit-limit/20 }

// unconsumed returns the subjects that no consumer of the stream takes.
func (s *Sink) unconsumed(ctx context.Context, l *link, stream string, subjects []string) ([]string, error) {
	for offset := 0; ; {
		page, err := s.askOne(ctx, l, question{"CONSUMER.LIST." + stream, map[string]int{"offset": offset}})
		for _, consumer := range page.Consumers {
			subjects = slices.DeleteFunc(subjects, consumer.takes)
		}
		if offset += len(page.Consumers); err != nil || len(page.Consumers) == 0 || offset >= page.Total {
			return subjects, err
		}
	}
}

func (c consumerInfo) takes(subject string) bool {
	filters := c.Config.Filters
	if len(filters) == 0 {
		filters = []string{c.Config.Filter}
	}
	return slices.ContainsFunc(filters, func(filter string) bool {
		wanted, got := strings.Split(filter, "."), strings.Split(subject, ".")
		if last := len(wanted) - 1; wanted[last] == ">" && len(got) > last {
			wanted, got = wanted[:last], got[:last]
		}
		return filter == "" || slices.EqualFunc(wanted, got, func(w, g string) bool { return w == "*" || w == g })
	})
}
