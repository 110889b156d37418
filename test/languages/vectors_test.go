package languages

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"os"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/outbox"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type vector struct {
	Input           []string
	Canonical, Want string
}

// checkVectors wants a function for every group in the file, and no other.
func checkVectors(t *testing.T, functions map[string]func(vector) (string, error)) {
	file, err := os.ReadFile("../../examples/vectors.json")
	require.NoError(t, err)
	var groups map[string][]vector
	require.NoError(t, json.Unmarshal(file, &groups))
	require.Len(t, groups, len(functions))
	for group, compute := range functions {
		require.NotEmpty(t, groups[group], group)
		for _, v := range groups[group] {
			got, err := compute(v)
			require.NoError(t, err, "%s %q", group, v.Input)
			assert.Equal(t, v.Want, got, "%s %q", group, v.Input)
		}
	}
}

func connect(t *testing.T, url string) *pgx.Conn {
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return conn
}

func TestVectorsInSQL(t *testing.T) {
	db := connect(t, testenv.SharedPostgres(t).NewOutbox(t))
	value := func(expression string, args ...any) (result string, err error) {
		err = db.QueryRow(t.Context(), "SELECT "+expression, args...).Scan(&result)
		return result, err
	}
	checkVectors(t, map[string]func(vector) (string, error){
		"derived_ids": func(v vector) (string, error) {
			return value("outbox.derive_id($1, $2)::text", v.Input[0], v.Input[1])
		},
		"idempotency_keys": func(v vector) (string, error) {
			return value("inbox.idempotency_key($1, $2)", v.Input[0], v.Input[1])
		},
		"body_hashes": func(v vector) (string, error) {
			return value("encode(sha256(decode($1, 'hex')), 'hex')", v.Input[0])
		},
		// Postgres cannot write canonical JSON, so it starts from that form.
		"json_hashes": func(v vector) (string, error) {
			return value("encode(sha256(convert_to($1, 'UTF8')), 'hex')", v.Canonical)
		},
	})
}

func TestVectorsInGo(t *testing.T) {
	tx, err := connect(t, testenv.SharedPostgres(t).NewOutbox(t)).Begin(t.Context())
	require.NoError(t, err)
	checkVectors(t, map[string]func(vector) (string, error){
		"derived_ids": func(v vector) (string, error) {
			ids, err := outbox.Enqueue(t.Context(), tx, outbox.Message{Topic: v.Input[0], DedupKey: v.Input[1]})
			if err != nil {
				return "", err
			}
			return ids[0], nil
		},
		"idempotency_keys": func(v vector) (string, error) {
			return inbox.IdempotencyKey(v.Input[0], v.Input[1]), nil
		},
		"body_hashes": func(v vector) (string, error) {
			body, err := hex.DecodeString(v.Input[0])
			if err != nil {
				return "", err
			}
			return inbox.BodyDigest.Of(inbox.Message{Body: body})
		},
		"json_hashes": func(v vector) (string, error) {
			return inbox.JSONDigest.Of(inbox.Message{Body: []byte(v.Input[0])})
		},
	})
}
