package nats

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
)

// apiSilence is how long JetStream's API may take. Without a leader it may never answer.
const apiSilence = 2 * time.Second

// JetStream's error codes.
const (
	codeAccountFull      = 10002
	codeAccountDisabled  = 10039
	codeMessageTooLarge  = 10054
	codeDisabled         = 10076
	codeStoreFailed      = 10077
	codeHeadersTooLarge  = 10097
	codeSealed           = 10109
	codeDuplicatePending = 10158
)

var (
	errDisabled    = errors.New("JetStream is not enabled for this server, account or domain")
	errUnavailable = errors.New("JetStream is unavailable")
	errMayNotAsk   = errors.New("the user may not publish to")
)

type apiError struct {
	Status      int    `json:"code"`
	Code        int    `json:"err_code"`
	Description string `json:"description"`
}

func (e *apiError) Error() string { return fmt.Sprintf("%.200s (%d)", e.Description, e.Code) }

// question is a read-only request to JetStream's API. The client's own package
// would wait in vain for one that the user may not send.
type question struct {
	subject string // without the API's prefix
	body    any
}

// answer has the fields of every answer that the sink reads.
type answer struct {
	err error

	Streams   []string
	Total     int
	Consumers []consumerInfo
	streamInfo
}

// ask returns an answer for each question, and fails only if the link does.
func (s *Sink) ask(ctx context.Context, l *link, questions ...question) ([]answer, error) {
	answers := make([]answer, len(questions))
	requests := make([]*request, len(questions))
	for i, q := range questions {
		requests[i] = &request{msg: &nats.Msg{Subject: s.api + q.subject}, accepts: isAnswer}
		if q.body != nil {
			requests[i].msg.Data, _ = json.Marshal(q.body) // maps of strings and numbers cannot fail
		}
	}
	_, err := l.exchange(requests, within(ctx, apiSilence))
	l.forget(requests)
	for i, r := range requests {
		answers[i] = answerOf(r)
	}
	return answers, err
}

func (s *Sink) askOne(ctx context.Context, l *link, q question) (answer, error) {
	answers, err := s.ask(ctx, l, q)
	if err == nil {
		err = answers[0].err
	}
	return answers[0], err
}

func isAnswer(reply []byte) bool {
	var a struct{ Type string }
	return json.Unmarshal(reply, &a) == nil && strings.HasPrefix(a.Type, "io.nats.jetstream.")
}

func answerOf(r *request) (a answer) {
	var failure struct{ Error *apiError }
	_ = json.Unmarshal(r.reply, &failure) // a reply has passed isAnswer
	switch e := failure.Error; {
	case r.fate == forbidden:
		a.err = fmt.Errorf("%w %s", errMayNotAsk, r.msg.Subject)
	case r.fate == unheard, e != nil && (e.Code == codeDisabled || e.Code == codeAccountDisabled):
		a.err = errDisabled
	case r.fate != answered:
		a.err = fmt.Errorf("%w: it does not answer", errUnavailable)
	case e != nil:
		a.err = fmt.Errorf("%w: %w", errUnavailable, e)
	default:
		a.err = json.Unmarshal(r.reply, &a)
	}
	return a
}

// streamsOf asks which stream takes each subject.
func (s *Sink) streamsOf(ctx context.Context, l *link, subjects []string) (map[string]answer, error) {
	found := map[string]answer{}
	var questions []question
	var asked []string
	for _, subject := range subjects {
		if _, seen := found[subject]; !seen {
			found[subject], asked = answer{}, append(asked, subject)
			questions = append(questions, question{"STREAM.NAMES", map[string]string{"subject": subject}})
		}
	}
	answers, err := s.ask(ctx, l, questions...)
	for i, subject := range asked {
		found[subject] = answers[i]
	}
	return found, err
}

// within shortens a wait under a near deadline. A call that ran out of time
// would count as an outage, and one silent subject would then stop all others.
func within(ctx context.Context, wait time.Duration) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return min(wait, max(time.Until(deadline)/3, 200*time.Millisecond))
	}
	return wait
}
