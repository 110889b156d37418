package outboxdb

import (
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/internal/pgerr"
)

func TestAdviceKeepsTheServersDetailAndHintOnce(t *testing.T) {
	for _, code := range []string{"42501", "55P03", "57014", "53300"} {
		err := Advise(pgerr.Explain(&pgconn.PgError{Code: code, Detail: "Why.", Hint: "How."}))
		assert.Equal(t, 1, strings.Count(err.Error(), "; detail: Why; hint: How"), err)
	}
}
