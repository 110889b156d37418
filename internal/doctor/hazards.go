package doctor

import (
	"context"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

func (e *exam) hazards(ctx context.Context, x outboxdb.Exam) error {
	for _, d := range e.Destinations {
		hazards, err := x.Hazards(ctx, d.Name)
		for _, h := range hazards {
			if h.Halts {
				e.fail(h.Remedy(), "%s", h.Problem())
			} else {
				e.warn(h.Remedy(), "%s", h.Problem())
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}
